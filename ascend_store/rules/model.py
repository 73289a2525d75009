"""The operator's rules as the node's data path sees them: plain types, and no protobuf."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from ascend_store.core.namespace import NamespaceInfo
from ascend_store.core.reasons import Mode

MAX_EPOCH = 1 << 37
"""The bound on epochs. An invalidation rule stores its epoch as a protobuf timestamp in seconds,
and such a timestamp cannot exceed the year 9999.
"""
MODEL_CUTOFF = "model-"
"""The prefix of every name that `model_cutoff` returns."""
ALL = ""
"""The name that a rule has in place of a namespace or an engine, if it applies to all of them."""


def model_cutoff(model: str) -> str:
    """Return the pseudo-namespace whose epoch is the time of a model's last invalidation.

    Invalidating a model raises the epochs of its known namespaces. The cutoff covers the others:
    it rules out the stored pages of namespaces that no running node knew of at that time. It is
    stored like any other epoch, as a rule and in the lower tiers.
    """
    return MODEL_CUTOFF + hashlib.sha256(model.encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Quota:
    """The limits on one tenant's share of a node's memory."""

    max_bytes: int = 0
    """The most memory that the tenant may use, or 0 for no limit. At this size, the tenant's new
    pages evict its own older pages.
    """
    reserved_bytes: int = 0
    """The memory that is guaranteed to the tenant. While it uses no more than this, no other tenant
    evicts its pages.
    """
    max_pinned_bytes: int | None = None
    """The limit on the tenant's retained pages. Despite its name, it covers keeps and holds as
    well as pins. None means half of the memory that the tenant may use."""


NO_QUOTA = Quota()


class Switch(NamedTuple):
    """An operator's choice of whether an engine loads and saves."""

    mode: Mode
    precedence: tuple[int, str, bytes] = (0, "", b"")
    """The (timestamp, author, encoded rule) of the switch's rule. Of several switches that apply to
    one engine, the one with the highest tuple takes effect.
    """


class RuleObserver:
    """Is notified when an operator's rule changes.

    A subclass overrides the methods that it needs, and is registered with `Rules.add_observer`.

    Each method is called after the change, so that `Rules` already answers with the new value. A
    call may repeat a value that the observer has already seen.
    """

    def on_epoch_changed(self, namespace: str) -> None:
        """Handle an invalidation of a namespace, or a new `model_cutoff`."""

    def on_max_age_changed(self, namespace: str) -> None:
        """Handle a maximum age that was set or removed for one namespace, or for `ALL`."""

    def on_quota_changed(self, tenant: str) -> None:
        """Handle a quota that was set or removed."""

    def on_switch_changed(self) -> None:
        """Handle a switch that was set or removed. It may change the mode of any engine."""

    def on_namespace_recorded(self, namespace: str) -> None:
        """Handle a namespace whose description was added to or renewed in `Rules.namespaces`."""

    def on_membership_renewed(self, node: str) -> None:
        """Handle the renewal of a node's membership of the fleet."""


class Rules:
    """The epochs, maximum ages, quotas, switches and known namespaces in force on this node.

    Answers are valid until the next change, which observers learn of. An instance of this class
    keeps its rules in memory only, which suits tests and the capacity replay. A running node has
    the subclass `RuleStore`, which also replicates every rule.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        """The wall clock, in Unix seconds."""
        self.is_current = True
        """False on a node of a fleet until it has received the fleet's rules for the first time."""
        self.namespaces: dict[str, NamespaceInfo] = {}
        """What engines have reported of their namespaces, by namespace id. Do not modify it."""
        self._observers: list[RuleObserver] = []
        self._epochs: dict[str, int] = {}
        # The second item of each value is the Unix time at which the rule expires.
        self._max_ages_s: dict[str, tuple[float, float]] = {}
        self._quotas: dict[str, tuple[Quota, float]] = {}
        self._switches: dict[str, tuple[Switch, float]] = {}
        self._namespace_renewed_at: dict[str, tuple[int, float]] = {}

    def add_observer(self, observer: RuleObserver) -> None:
        """Send all later changes to an observer. Observers are called in the order of adding."""
        self._observers.append(observer)

    # Queries

    def epoch(self, namespace: str) -> int:
        """Return a namespace's epoch. Pages that were saved under a lower one are invalid."""
        return self._epochs.get(namespace, 0)

    def invalidated_namespaces(self) -> list[str]:
        """Return the id of each namespace that has ever been invalidated. The list includes the
        pseudo-namespaces that record the invalidation of a whole model (see `model_cutoff`).
        """
        return list(self._epochs)

    def next_epoch(self, namespace: str) -> int:
        """Return the epoch that a new invalidation of this namespace would set.

        It is the Unix time in seconds, or the current epoch + 1 if that is higher, but never more
        than `MAX_EPOCH - 1`.
        """
        now = int(self.clock())
        if now >= MAX_EPOCH // 2:  # A clock that is this far off must not use up the epochs.
            now = 0
        return min(max(now, self.epoch(namespace) + 1), MAX_EPOCH - 1)

    def cutoffs(self, namespace: str) -> list[str]:
        """Return the `model_cutoff` of each model name under which this namespace is served, or an
        empty list if the namespace is unknown.

        Each is the name of a pseudo-namespace whose epoch records when that whole model was last
        invalidated.
        """
        info = self.namespaces.get(namespace)
        return [model_cutoff(model) for model in info.models] if info else []

    def cutoff_time(self, namespace: str) -> float:
        """Return the Unix time before which a namespace's stored pages are invalid, or -inf.

        There is such a time if the namespace's model was invalidated while no running node knew of
        the namespace, so that its own epoch was not raised.
        """
        latest = max(map(self.epoch, self.cutoffs(namespace)), default=0)
        return latest + 1 if latest > self.epoch(namespace) else -inf  # Epochs are whole seconds.

    def max_age_s(self, namespace: str) -> float:
        """Return the maximum age of a namespace's pages, or infinity if there is none.

        If both the namespace and `ALL` have a maximum age, the lower one counts.
        """
        shortest_s = inf
        for name in (ALL, namespace):
            entry = self._max_ages_s.get(name)
            if entry and entry[1] > self.clock():
                shortest_s = min(shortest_s, entry[0])
        return shortest_s

    def max_ages_s(self) -> dict[str, float]:
        """Return the effective maximum age of each namespace that has one of its own.

        The key `ALL`, if it is there, gives the maximum age of all other namespaces.
        """
        return {
            namespace: self.max_age_s(namespace)
            for namespace, (_, expires_at) in self._max_ages_s.items()
            if expires_at > self.clock()
        }

    def quota(self, tenant: str) -> Quota:
        """Return a tenant's quota, which is `NO_QUOTA` if none is set."""
        entry = self._quotas.get(tenant)
        return entry[0] if entry and entry[1] > self.clock() else NO_QUOTA

    def quotas(self) -> dict[str, Quota]:
        """Return all quotas that are set, by tenant."""
        return {
            tenant: quota
            for tenant, (quota, expires_at) in self._quotas.items()
            if expires_at > self.clock()
        }

    def mode(self, *names: str) -> Mode:
        """Return whether an engine is on, save-only or off, by the latest switch that applies.

        `names` are all names by which a switch can select the engine. The default is `Mode.ON`.
        """
        latest = None
        for name in (ALL, *names):
            entry = self._switches.get(name)
            if not entry or entry[1] <= self.clock():
                continue
            if latest is None or entry[0].precedence > latest.precedence:
                latest = entry[0]
        return latest.mode if latest else Mode.ON

    def namespace_renewed_at(self, namespace: str) -> float:
        """Return the Unix time at which any node last recorded this namespace, or else -inf."""
        entry = self._namespace_renewed_at.get(namespace)
        return entry[0] if entry and entry[1] > self.clock() else -inf

    # Changes that the node makes itself. `RuleStore` replicates them.

    def learn_epoch(self, namespace: str, epoch: int) -> None:
        """Raise a namespace's epoch to one that an engine or a lower tier has reported."""
        if epoch > self.epoch(namespace):
            self._write_epoch(namespace, epoch)

    def invalidate(self, namespace: str) -> None:
        """Raise a namespace's epoch to `next_epoch`, which makes all of its pages invalid."""
        self._write_epoch(namespace, self.next_epoch(namespace))

    def record_namespace(self, info: NamespaceInfo, lifetime_s: int) -> None:
        """Store a namespace's description. It expires after `lifetime_s` unless recorded again."""
        now = int(self.clock())
        self.namespaces[info.id] = info
        self.apply_namespace_renewal(info.id, now, now + lifetime_s)

    def leave_fleet(self, node: str) -> None:
        """End a node's membership of the fleet, so that invalidations stop waiting for that node.

        This base class has no fleet, so it does nothing. `RuleStore` overrides the method.
        """

    def forget_expired(self) -> None:
        """Drop the descriptions of namespaces that were not renewed in time. Call no observer."""
        for namespace, (_, expires_at) in list(self._namespace_renewed_at.items()):
            if expires_at <= self.clock():
                del self._namespace_renewed_at[namespace], self.namespaces[namespace]

    def _write_epoch(self, namespace: str, epoch: int) -> None:
        self.apply_epoch(namespace, epoch)

    # Changes to this object alone. `RuleStore` calls them for each replicated rule that wins.

    def apply_epoch(self, namespace: str, epoch: int) -> None:
        """Set a namespace's epoch, and call the observers."""
        self._epochs[namespace] = epoch
        for observer in self._observers:
            observer.on_epoch_changed(namespace)

    def apply_max_age(
        self, namespace: str, max_age_s: float | None, expires_at: float = inf
    ) -> None:
        """Set a maximum age, or remove it with None, and call the observers."""
        if max_age_s is None:
            self._max_ages_s.pop(namespace, None)
        else:
            self._max_ages_s[namespace] = (max_age_s, expires_at)
        for observer in self._observers:
            observer.on_max_age_changed(namespace)

    def apply_quota(self, tenant: str, quota: Quota | None, expires_at: float = inf) -> None:
        """Set a quota, or remove it with None, and call the observers."""
        if quota is None:
            self._quotas.pop(tenant, None)
        else:
            self._quotas[tenant] = (quota, expires_at)
        for observer in self._observers:
            observer.on_quota_changed(tenant)

    def apply_switch(self, engine: str, switch: Switch | None, expires_at: float = inf) -> None:
        """Set a switch, or remove it with None, and call the observers."""
        if switch is None:
            self._switches.pop(engine, None)
        else:
            self._switches[engine] = (switch, expires_at)
        for observer in self._observers:
            observer.on_switch_changed()

    def apply_namespace_renewal(self, namespace: str, renewed_at: int, expires_at: float) -> None:
        """Note when a namespace's description was recorded and will expire. Call the observers."""
        self._namespace_renewed_at[namespace] = (renewed_at, expires_at)
        for observer in self._observers:
            observer.on_namespace_recorded(namespace)

    def apply_membership(self, node: str) -> None:
        """Let the observers know that a node's membership has been renewed."""
        for observer in self._observers:
            observer.on_membership_renewed(node)
