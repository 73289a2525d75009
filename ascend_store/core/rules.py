"""The operator's lasting changes. Copies that merge each other's rules, in any order, end equal."""

import time
from collections.abc import Callable, Iterable, Iterator
from math import inf

import msgspec

from ascend_store.core.profile import Profile
from ascend_store.core.reasons import Mode
from ascend_store.v1 import admin_pb2 as pb

_NS = 10**9
_MODES = {pb.MODE_ON: Mode.ON, pb.MODE_SAVE_ONLY: Mode.SAVE_ONLY, pb.MODE_OFF: Mode.OFF}
MAX_PROFILES = 1024


def invalidation(namespace: str, epoch: int, author: str = "") -> pb.Rule:
    """Dated by its epoch, so that the highest wins wherever it was learnt."""
    rule = pb.Rule(name=f"invalidation/{namespace}", author=author)
    rule.invalidation.namespace, rule.invalidation.epoch = namespace, epoch
    rule.update_time.FromSeconds(epoch)
    return rule


class Rules:
    """Of two rules with one name the later counts. One is lifted by a later one of no kind, which
    is kept, so that a node that was away does not bring the first back.

    Names are `invalidation/NAMESPACE`, `quota/TENANT`, `max_age/NAMESPACE`, `switch/ENGINE`,
    `pin/ID` and `profile/NAMESPACE`.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.is_current = True
        """False in a fleet until its rules have been heard once: some may have been missed."""
        self.listeners: list[Callable[[pb.Rule], None]] = []
        """Each is told of every rule that wins."""
        self.profiles: dict[str, Profile] = {}
        self._rules: dict[str, pb.Rule] = {}

    def __iter__(self) -> Iterator[pb.Rule]:
        """Those that lift others too."""
        return iter(list(self._rules.values()))

    def get(self, name: str) -> pb.Rule | None:
        """If it is in force."""
        rule = self._rules.get(name)
        return rule if rule and rule.WhichOneof("kind") and not self._has_lapsed(rule) else None

    def in_force(self, kind: str = "") -> list[pb.Rule]:
        return [r for name in self._rules if name.startswith(kind) and (r := self.get(name))]

    def dated(self, rule: pb.Rule) -> pb.Rule:
        """Make it the latest of its name, whatever the clocks say."""
        before = self._rules.get(rule.name, pb.Rule()).update_time.ToNanoseconds()
        rule.update_time.FromNanoseconds(max(int(self.clock() * _NS), before + 1))
        return rule

    def merge(self, rules: Iterable[pb.Rule]) -> list[pb.Rule]:
        """Gives those that were news."""
        news = []
        for rule in rules:
            before = self._rules.get(rule.name)
            if before is None or _rank(rule) > _rank(before):
                self._keep(rule)
                news.append(rule)
                for listener in self.listeners:
                    listener(rule)
        return news

    def forget_lapsed(self) -> None:
        for rule in filter(self._has_lapsed, self):
            self._forget(rule.name)

    def epoch(self, namespace: str) -> int:
        rule = self._rules.get(f"invalidation/{namespace}")
        return rule.invalidation.epoch if rule else 0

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
        self._rules[rule.name] = rule
        if rule.HasField("profile"):
            profile = msgspec.msgpack.decode(rule.profile, type=Profile)
            self.profiles[profile.id] = profile
            if len(self.profiles) > MAX_PROFILES:
                names = (f"profile/{namespace}" for namespace in self.profiles)
                self._forget(min(names, key=lambda n: self._rules[n].update_time.seconds))

    def _forget(self, name: str) -> None:
        del self._rules[name]
        self.profiles.pop(name.removeprefix("profile/"), None)

    def _has_lapsed(self, rule: pb.Rule) -> bool:
        return (
            rule.HasField("expire_time") and rule.expire_time.ToNanoseconds() <= self.clock() * _NS
        )


def _rank(rule: pb.Rule) -> tuple[int, bytes]:
    return rule.update_time.ToNanoseconds(), rule.SerializeToString(deterministic=True)
