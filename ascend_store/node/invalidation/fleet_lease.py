"""The node's side of its membership of a fleet. See `node/invalidation/membership.py`."""

from collections.abc import Callable
from math import inf

from ascend_store.node.invalidation.membership import SERVES_FOR_S, NodeIdentity, member_rule_name
from ascend_store.rules.store import RuleStore
from ascend_store.v1 import admin_pb2 as pb


class FleetLease:
    """Follows the rule that the admin process renews for as long as it reaches the fleet."""

    def __init__(
        self, identity: NodeIdentity, rules: RuleStore, clock: Callable[[], float]
    ) -> None:
        self._identity, self._rules, self._clock = identity, rules, clock
        self._rule_name = member_rule_name(identity.name)
        self._renewed_at = inf
        rules.listeners.append(self._hear_rule)

    @property
    def has_lapsed(self) -> bool:
        """Whether the fleet may have been invalidated without waiting for this node."""
        return not self._identity.has_disk and self._clock() > self._renewed_at + SERVES_FOR_S

    def leave(self) -> None:
        """End the membership, because the node is ending and none of its pages remain."""
        self._rules.merge([self._rules.tombstone(self._rule_name, self._identity.name)])

    def _hear_rule(self, rule: pb.Rule) -> None:
        if rule.name == self._rule_name and rule.HasField("member"):
            self._renewed_at = self._clock()
