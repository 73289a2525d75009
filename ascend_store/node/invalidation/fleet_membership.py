"""The node's side of its membership of a fleet. See `node/invalidation/membership.py`."""

from collections.abc import Callable
from math import inf

from ascend_store.node.invalidation.membership import SERVES_FOR_S, NodeIdentity
from ascend_store.rules.model import RuleObserver, Rules


class FleetMembership(RuleObserver):
    """Tracks whether this node is still a member of its fleet, and so is sure to learn of every
    invalidation. The membership is a rule that the node's admin process renews through Redis.
    """

    def __init__(self, identity: NodeIdentity, rules: Rules, clock: Callable[[], float]) -> None:
        self._identity, self._rules, self._clock = identity, rules, clock
        self._renewed_at = inf
        rules.add_observer(self)

    @property
    def has_expired(self) -> bool:
        """Whether this node's membership of the fleet was last renewed so long ago that an
        invalidation may have completed without it. The node must then serve no page.
        """
        return not self._identity.has_disk and self._clock() > self._renewed_at + SERVES_FOR_S

    def leave(self) -> None:
        """End this node's membership of the fleet, so that invalidations stop waiting for it. Call
        this only if the node is shutting down and none of its pages will outlive it.
        """
        self._rules.leave_fleet(self._identity.name)

    def on_membership_renewed(self, node: str) -> None:
        if node == self._identity.name:
            self._renewed_at = self._clock()
