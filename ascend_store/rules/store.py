"""The replicated form of the rules: a last-writer-wins map of protobuf `Rule` messages.

Replicas that merge each other's rules end up equal, whatever the order. The messages are the
stored format `rules.v1`, so a rule of an unknown kind is kept and passed on unchanged, and the
tie-break in `_precedence` must stay as it is.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import Any

import msgspec

from ascend_store.core.namespace import NamespaceInfo
from ascend_store.core.reasons import Mode
from ascend_store.rules.model import Quota, Rules, Switch
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

_NS_PER_S = 10**9
_TOMBSTONE_S = 30 * 86400
"""How long the tombstone of a removed rule is kept, in seconds.

A node that is away for longer than this may bring the removed rule back.
"""
_MODES = {pb.MODE_ON: Mode.ON, pb.MODE_SAVE_ONLY: Mode.SAVE_ONLY, pb.MODE_OFF: Mode.OFF}
MAX_NAMESPACE_RULES = 1024
"""How many descriptions of namespaces are kept. Each is a rule named `profile/NAMESPACE`."""
MAX_PIN_TOMBSTONES = 4096
"""The most tombstones (records of removal) of pins that are kept. They need a limit because a
router may pin and unpin every session's prompt.
"""

_UpdateTimes = dict[str, tuple[int, str]]
"""For each rule's name, the pair (update time in nanoseconds, name). The lowest pair is the oldest
rule. The name breaks ties, so that all nodes agree on the order.
"""


def invalidation(namespace: str, epoch: int, author: str = "") -> pb.Rule:
    """Return the rule that sets an epoch. Its timestamp is the epoch, so the highest epoch wins."""
    rule = pb.Rule(name=f"invalidation/{namespace}", author=author)
    rule.invalidation.namespace, rule.invalidation.epoch = namespace, epoch
    rule.update_time.FromSeconds(epoch)
    return rule


def member_rule_name(node: str) -> str:
    """Return the name of the rule that lists a node as a member of its fleet."""
    return f"member/{node}"


class RuleStore(Rules):
    """One replica of the operator's rules, as protobuf messages by name.

    Each accepted rule also updates the base class `Rules`, which the data path queries.

    Of two rules with the same name, the one with the later timestamp wins. A rule is removed by a
    tombstone: a later rule without a kind. The tombstone is kept, so that a node that was away
    does not bring the removed rule back. For the same reason, a pin whose TTL was shortened
    leaves a tombstone when it expires.

    An invalidation is kept forever, because no backend can report when the last page that it
    rules out is gone.

    The names are `invalidation/NAMESPACE`, `quota/TENANT`, `max_age/NAMESPACE`, `switch/ENGINE`,
    `pin/ID`, `profile/NAMESPACE` and `member/NODE`.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        super().__init__(clock)
        self.listeners: list[Callable[[pb.Rule], None]] = []
        """Functions that `merge` calls with each rule that it accepts, after the observers.

        They are for code that stores or forwards the message. Code that acts on a rule's meaning is
        a `RuleObserver` instead.
        """
        self._rules: dict[str, pb.Rule] = {}
        self._expires_at: dict[str, float] = {}
        self._superseded_until_ns: dict[str, int] = {}
        """For each pin whose TTL was shortened or that was removed early, by rule name: the latest
        expiry of its earlier versions, in Unix nanoseconds. Until then, a node that was away could
        bring such a version back.
        """
        self._namespace_times: _UpdateTimes = {}
        self._pin_tombstone_times: _UpdateTimes = {}

    def __iter__(self) -> Iterator[pb.Rule]:
        """Yield every rule that another replica needs to catch up, including tombstones.

        A pin whose TTL was shortened also yields a tombstone that is dated just before the pin, so
        it does not remove the pin. That tombstone tells the other replica until when an earlier
        version of the pin could come back.
        """
        superseded = [self._pin_tombstone(name, earlier_ns=1) for name in self._superseded_until_ns]
        return iter([*self._rules.values(), *superseded])

    def get(self, name: str) -> pb.Rule | None:
        """Return the rule of this name, unless it is missing, removed or expired."""
        rule = self._rules.get(name)
        if rule and rule.WhichOneof("kind") and self._expires_at.get(name, inf) > self.clock():
            return rule
        return None

    def in_force(self, prefix: str = "") -> list[pb.Rule]:
        """Return the rules whose names have this prefix, except removed and expired ones."""
        found = (self.get(name) for name in self._rules if name.startswith(prefix))
        return [rule for rule in found if rule]

    def dated(self, rule: pb.Rule) -> pb.Rule:
        """Set a new rule's timestamp so that `merge` will accept it, and return the rule.

        The timestamp is the present time, but later than that of the stored rule of the same name,
        even if clocks disagree. A switch is also dated later than all other switches.
        """
        rivals = [self._rules.get(rule.name, pb.Rule())]
        if rule.name.startswith("switch/"):
            rivals += self.in_force("switch/")
        latest_ns = max(rival.update_time.ToNanoseconds() for rival in rivals)
        rule.update_time.FromNanoseconds(max(int(self.clock() * _NS_PER_S), latest_ns + 1))
        return rule

    def tombstone(self, name: str, author: str) -> pb.Rule:
        """Return a tombstone that, once it is merged, removes the rule of this name."""
        rule = pb.Rule(name=name, author=author)
        rule.expire_time.FromSeconds(int(self.clock()) + _TOMBSTONE_S)
        return self.dated(rule)

    def removed_by(self, name: str) -> str | None:
        """Return the author of the tombstone of this name, or None if there is no tombstone."""
        rule = self._rules.get(name)
        return rule.author if rule and not rule.WhichOneof("kind") else None

    def merge(self, rules: Iterable[pb.Rule]) -> list[pb.Rule]:
        """Store each rule that is newer than the stored rule of its name, and return those rules.

        The observers and the listeners are called for each stored rule.
        """
        winners = []
        for rule in rules:
            present = self._rules.get(rule.name)
            wins = present is None or _precedence(rule) > _precedence(present)
            if present is not None and rule.name.startswith("pin/"):
                winner, loser = (rule, present) if wins else (present, rule)
                self._note_superseded_pin(winner, loser)
            if wins:
                self._store(rule)
                self._apply(rule)
                winners.append(rule)
                for listener in self.listeners:
                    listener(rule)
        return winners

    # The node's own changes become replicated rules.

    def record_namespace(self, info: NamespaceInfo, lifetime_s: int) -> None:
        rule = self.dated(pb.Rule(name=f"profile/{info.id}", profile=msgspec.msgpack.encode(info)))
        rule.expire_time.FromSeconds(rule.update_time.seconds + lifetime_s)
        self.merge([rule])

    def leave_fleet(self, node: str) -> None:
        self.merge([self.tombstone(member_rule_name(node), author=node)])

    def forget_expired(self) -> None:
        """Drop the expired rules.

        An expired pin leaves a tombstone if an earlier version of it had a later expiry, so that a
        node that still has that version cannot bring the pin back.
        """
        now = self.clock()
        for name in [name for name, at in self._expires_at.items() if at <= now]:
            needs_tombstone = self._superseded_until_ns.get(name, 0) > now * _NS_PER_S
            tombstones = [self._pin_tombstone(name)] if needs_tombstone else []
            self._forget(name)
            self.merge(tombstones)

    def _write_epoch(self, namespace: str, epoch: int) -> None:
        self.merge([invalidation(namespace, epoch)])

    def _store(self, rule: pb.Rule) -> None:
        """Store a rule that `merge` has accepted, in place of any older rule of the same name."""
        name = rule.name
        self._rules[name] = rule
        self._expires_at.pop(name, None)
        self._pin_tombstone_times.pop(name, None)
        if rule.HasField("expire_time"):
            self._expires_at[name] = rule.expire_time.ToNanoseconds() / _NS_PER_S
        if rule.HasField("profile"):
            try:
                info = msgspec.msgpack.decode(rule.profile, type=NamespaceInfo)
                self.namespaces[info.id] = info
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                logger.warning("cannot read %r, which another release made: %s", name, error)
            self._add_and_trim(self._namespace_times, rule, MAX_NAMESPACE_RULES)
        elif name.startswith("pin/") and not rule.WhichOneof("kind"):
            self._add_and_trim(self._pin_tombstone_times, rule, MAX_PIN_TOMBSTONES)

    def _apply(self, rule: pb.Rule) -> None:
        """Update the epochs, quotas and other plain values from a rule, and call the observers."""
        kind, slash, subject = rule.name.partition("/")
        if not slash or rule.name not in self._rules:
            return
        is_set = rule.WhichOneof("kind") is not None
        expires_at = self._expires_at.get(rule.name, inf)
        if kind == "invalidation":
            self.apply_epoch(subject, rule.invalidation.epoch)
        elif kind == "max_age":
            max_age_s = rule.max_age.age.ToNanoseconds() / _NS_PER_S
            self.apply_max_age(subject, max_age_s if is_set else None, expires_at)
        elif kind == "quota":
            self.apply_quota(subject, _quota(rule.quota) if is_set else None, expires_at)
        elif kind == "switch":
            switch = Switch(_MODES.get(rule.switch.mode, Mode.ON), _precedence(rule))
            self.apply_switch(subject, switch if is_set else None, expires_at)
        elif kind == "member" and rule.HasField("member"):
            self.apply_membership(subject)
        elif kind == "profile" and is_set:
            self.apply_namespace_renewal(subject, rule.update_time.seconds, expires_at)
        elif kind == "profile":
            self._namespace_renewed_at.pop(subject, None)

    def _note_superseded_pin(self, winner: pb.Rule, loser: pb.Rule) -> None:
        until_ns = max(
            self._superseded_until_ns.pop(winner.name, 0), loser.expire_time.ToNanoseconds()
        )
        if until_ns > winner.expire_time.ToNanoseconds():
            self._superseded_until_ns[winner.name] = until_ns

    def _pin_tombstone(self, name: str, earlier_ns: int = 0) -> pb.Rule:
        """Return a tombstone for this pin that lasts until the latest expiry of the pin's earlier
        versions, so that no node can bring one of them back.

        Its timestamp is `earlier_ns` nanoseconds before that of the stored rule.
        """
        rule = pb.Rule(name=name)
        rule.update_time.FromNanoseconds(self._rules[name].update_time.ToNanoseconds() - earlier_ns)
        rule.expire_time.FromNanoseconds(self._superseded_until_ns[name])
        return rule

    def _add_and_trim(self, times: _UpdateTimes, rule: pb.Rule, limit: int) -> None:
        """Add a rule's update time to `times`. If `times` then has more than `limit` rules, drop
        the oldest of them from the store.
        """
        times[rule.name] = (rule.update_time.ToNanoseconds(), rule.name)
        if len(times) > limit:
            self._forget(min(times.values())[1])

    def _forget(self, name: str) -> None:
        """Drop every trace of a rule, without calling observers or listeners."""
        for by_name in (
            self._rules,
            self._expires_at,
            self._superseded_until_ns,
            self._namespace_times,
            self._pin_tombstone_times,
        ):
            by_name.pop(name, None)
        kind, _, subject = name.partition("/")
        by_subject: dict[str, dict[str, Any]] = {
            "invalidation": self._epochs,
            "max_age": self._max_ages_s,
            "quota": self._quotas,
            "switch": self._switches,
            "profile": self._namespace_renewed_at,
        }
        if kind in by_subject:
            by_subject[kind].pop(subject, None)
        self.namespaces.pop(name.removeprefix("profile/"), None)


def _quota(quota: pb.Quota) -> Quota:
    max_pinned_bytes = quota.max_pinned_bytes if quota.HasField("max_pinned_bytes") else None
    return Quota(quota.max_bytes, quota.reserved_bytes, max_pinned_bytes)


def _precedence(rule: pb.Rule) -> tuple[int, str, bytes]:
    """Return a rule's sort key: its timestamp, its author and its encoding. Of two rules with the
    same name, `merge` keeps the one with the higher key.

    An operator's invalidation thus wins over one with the same epoch that a node has learnt from an
    engine or a tier, because the latter has an empty author.
    """
    return rule.update_time.ToNanoseconds(), rule.author, rule.SerializeToString(deterministic=True)
