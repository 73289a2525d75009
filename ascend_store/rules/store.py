"""The operator's lasting changes. Copies that merge each other's rules, in any order, end equal."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from math import inf

import msgspec

from ascend_store.core.namespace_info import NamespaceInfo
from ascend_store.core.reasons import Mode
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

_NS = 10**9
_TOMBSTONE_S = 30 * 86400
"""A node that was away for longer than this may bring a lifted rule back."""
_MODES = {pb.MODE_ON: Mode.ON, pb.MODE_SAVE_ONLY: Mode.SAVE_ONLY, pb.MODE_OFF: Mode.OFF}
MODEL_CUTOFF = "model-"
MAX_PROFILES = 1024
MAX_LIFTED_PINS = 4096
"""A router may pin and unpin every session's prompt."""
MAX_EPOCH = 1 << 37
"""A rule is dated by its epoch, and a date ends with the year 9999."""

_Dates = dict[str, tuple[int, str]]
"""By a rule's name, its date and its name again, so that all nodes agree on the oldest."""


def invalidation(namespace: str, epoch: int, author: str = "") -> pb.Rule:
    """Dated by its epoch, so that the highest wins wherever it was learnt."""
    rule = pb.Rule(name=f"invalidation/{namespace}", author=author)
    rule.invalidation.namespace, rule.invalidation.epoch = namespace, epoch
    rule.update_time.FromSeconds(epoch)
    return rule


def model_cutoff(model: str) -> str:
    """Return the name under which the time of a model's last invalidation is kept.

    It is kept as an epoch is, in a rule and in the tiers. It rules out the stored pages of those of
    the model's namespaces that no running node knew of, and whose epochs were therefore not raised.
    """
    return MODEL_CUTOFF + hashlib.sha256(model.encode()).hexdigest()[:32]


class RuleStore:
    """Of two rules with one name the later counts. One is lifted by a later one of no kind, which
    is kept, so that a node that was away does not bring the first back. A pin that was cut short
    leaves such a rule when it lapses.

    An invalidation is kept for good: no backend can tell when the last page that it rules out has
    gone.

    Names are `invalidation/NAMESPACE`, `quota/TENANT`, `max_age/NAMESPACE`, `switch/ENGINE`,
    `pin/ID`, `profile/NAMESPACE` and `member/NODE`.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.is_current = True
        """False in a fleet until its rules have been heard once: some may have been missed."""
        self.listeners: list[Callable[[pb.Rule], None]] = []
        """Each is told of every rule that wins."""
        self.profiles: dict[str, NamespaceInfo] = {}
        self._rules: dict[str, pb.Rule] = {}
        self._lapses_at: dict[str, float] = {}
        self._beaten_until_ns: dict[str, int] = {}
        """By a pin's name, the last expiry of the rules that it has beaten, if that is later."""
        self._profile_dates: _Dates = {}
        self._lift_dates: _Dates = {}

    def __iter__(self) -> Iterator[pb.Rule]:
        """All that a copy needs. So those that lift others too, and for a pin that was cut short
        one that loses to it, and tells when it would have lapsed.
        """
        beaten = [self._lift(name, earlier_ns=1) for name in self._beaten_until_ns]
        return iter([*self._rules.values(), *beaten])

    def get(self, name: str) -> pb.Rule | None:
        """If it is in force."""
        rule = self._rules.get(name)
        if rule and rule.WhichOneof("kind") and self._lapses_at.get(name, inf) > self.clock():
            return rule
        return None

    def in_force(self, kind: str = "") -> list[pb.Rule]:
        return [r for name in self._rules if name.startswith(kind) and (r := self.get(name))]

    def dated(self, rule: pb.Rule) -> pb.Rule:
        """Date a rule later than every rule that it must win against, whatever the clocks say.

        Those are the rule of the same name and, for a switch, all other switches.
        """
        rivals = [self._rules.get(rule.name, pb.Rule())]
        if rule.name.startswith("switch/"):
            rivals += self.in_force("switch/")
        before = max(rival.update_time.ToNanoseconds() for rival in rivals)
        rule.update_time.FromNanoseconds(max(int(self.clock() * _NS), before + 1))
        return rule

    def tombstone(self, name: str, author: str) -> pb.Rule:
        """Return a dated rule that lifts the rule of this name."""
        rule = pb.Rule(name=name, author=author)
        rule.expire_time.FromSeconds(int(self.clock()) + _TOMBSTONE_S)
        return self.dated(rule)

    def lifted_by(self, name: str) -> str | None:
        """Return who lifted the rule of this name, or None if it is not lifted."""
        rule = self._rules.get(name)
        return rule.author if rule and not rule.WhichOneof("kind") else None

    def merge(self, rules: Iterable[pb.Rule]) -> list[pb.Rule]:
        """Gives those that were news."""
        news = []
        for rule in rules:
            before = self._rules.get(rule.name)
            is_news = before is None or _rank(rule) > _rank(before)
            if before is not None and rule.name.startswith("pin/"):
                self._note_beaten(*((rule, before) if is_news else (before, rule)))
            if is_news:
                self._keep(rule)
                news.append(rule)
                for listener in self.listeners:
                    listener(rule)
        return news

    def forget_lapsed(self) -> None:
        now = self.clock()
        for name in [name for name, at in self._lapses_at.items() if at <= now]:
            is_needed = self._beaten_until_ns.get(name, 0) > now * _NS
            lifts = [self._lift(name)] if is_needed else []
            self._forget(name)
            self.merge(lifts)

    def epoch(self, namespace: str) -> int:
        rule = self._rules.get(f"invalidation/{namespace}")
        return rule.invalidation.epoch if rule else 0

    def next_epoch(self, namespace: str) -> int:
        """Return the epoch for a new invalidation: the time, or else one above the present epoch.

        A namespace that has reached the last epoch stays there.
        """
        now = int(self.clock())
        return min(
            max(now if now < MAX_EPOCH // 2 else 0, self.epoch(namespace) + 1), MAX_EPOCH - 1
        )

    def cutoffs(self, namespace: str) -> list[str]:
        """Return the `model_cutoff` of each name under which a namespace is served."""
        profile = self.profiles.get(namespace)
        return [model_cutoff(model) for model in profile.models] if profile else []

    def cutoff_time(self, namespace: str) -> float:
        """Return the Unix time of an invalidation of this namespace's model that has missed it."""
        latest = max(map(self.epoch, self.cutoffs(namespace)), default=0)
        return latest + 1 if latest > self.epoch(namespace) else -inf  # Epochs are whole seconds.

    def learn_epoch(self, namespace: str, epoch: int) -> None:
        """From an engine or a tier that remembers an invalidation."""
        if epoch > self.epoch(namespace):
            self.merge([invalidation(namespace, epoch)])

    def quota(self, tenant: str) -> pb.Quota:
        rule = self.get(f"quota/{tenant}")
        return rule.quota if rule else pb.Quota(tenant=tenant)

    def max_age_s(self, namespace: str) -> float:
        rules = filter(None, (self.get("max_age/"), self.get(f"max_age/{namespace}")))
        return min((rule.max_age.age.ToNanoseconds() / _NS for rule in rules), default=inf)

    def mode(self, *names: str) -> Mode:
        """Of an engine that goes by these names."""
        rules = filter(None, (self.get(f"switch/{name}") for name in ("", *names)))
        latest = max(rules, key=_rank, default=None)
        return _MODES.get(latest.switch.mode, Mode.ON) if latest else Mode.ON

    def _keep(self, rule: pb.Rule) -> None:
        name = rule.name
        self._rules[name] = rule
        self._lapses_at.pop(name, None)
        self._lift_dates.pop(name, None)
        if rule.HasField("expire_time"):
            self._lapses_at[name] = rule.expire_time.ToNanoseconds() / _NS
        if rule.HasField("profile"):
            try:
                profile = msgspec.msgpack.decode(rule.profile, type=NamespaceInfo)
                self.profiles[profile.id] = profile
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                logger.warning("cannot read %r, which another release made: %s", name, error)
            self._bound(self._profile_dates, rule, MAX_PROFILES)
        elif name.startswith("pin/") and not rule.WhichOneof("kind"):
            self._bound(self._lift_dates, rule, MAX_LIFTED_PINS)

    def _note_beaten(self, winner: pb.Rule, loser: pb.Rule) -> None:
        until_ns = max(self._beaten_until_ns.pop(winner.name, 0), loser.expire_time.ToNanoseconds())
        if until_ns > winner.expire_time.ToNanoseconds():
            self._beaten_until_ns[winner.name] = until_ns

    def _lift(self, name: str, earlier_ns: int = 0) -> pb.Rule:
        """Of all that this pin has beaten."""
        rule = pb.Rule(name=name)
        rule.update_time.FromNanoseconds(self._rules[name].update_time.ToNanoseconds() - earlier_ns)
        rule.expire_time.FromNanoseconds(self._beaten_until_ns[name])
        return rule

    def _bound(self, dates: _Dates, rule: pb.Rule, limit: int) -> None:
        dates[rule.name] = (rule.update_time.ToNanoseconds(), rule.name)
        if len(dates) > limit:
            self._forget(min(dates.values())[1])

    def _forget(self, name: str) -> None:
        for table in (self._rules, self._lapses_at, self._profile_dates, self._lift_dates):
            table.pop(name, None)
        self._beaten_until_ns.pop(name, None)
        self.profiles.pop(name.removeprefix("profile/"), None)


def _rank(rule: pb.Rule) -> tuple[int, str, bytes]:
    """An invalidation that was only learnt has no author, and gives way to the one that has."""
    return rule.update_time.ToNanoseconds(), rule.author, rule.SerializeToString(deterministic=True)
