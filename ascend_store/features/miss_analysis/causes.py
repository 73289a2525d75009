"""A miss's reason with what is known of the case, and how the API tells it."""

from typing import NamedTuple

from ascend_store.core.reasons import ADVICE, Reason
from ascend_store.v1 import admin_pb2 as pb

UNEXPLAINED = frozenset(
    {
        Reason.NOT_STORED,
        Reason.NEEDS_SAME_BLOCK_SIZE,
        Reason.NEEDS_SAME_CP_SIZE,
        Reason.NEEDS_SAME_TP_SIZE,
    }
)
"""What an engine says of pages that it did not find."""


class MissCause(NamedTuple):
    reason: Reason
    lost_at: float = 0.0
    """In Unix seconds."""
    shed_for: Reason | None = None
    near_miss: pb.NearMiss | None = None
    is_guess: bool = False
    """The other namespace or layout has not been seen to have the pages."""
    node: str = ""
    """Another node, that has them."""

    def told(self, num_tokens: int) -> pb.Miss:
        detail, remedy = ADVICE[self.reason]
        if self.shed_for:
            detail = f"{detail} {ADVICE[self.shed_for].detail}"
            remedy = ADVICE[self.shed_for].remedy
        verb = "may have" if self.is_guess else "had"
        if near := self.near_miss:
            fields = ", ".join(each.field for each in near.differences)
            place = f" on node {self.node}" * bool(self.node)
            detail += (
                f" Namespace {near.namespace} {verb} the pages{place}. It differs in {fields}."
            )
            remedy = " ".join(dict.fromkeys(each.remedy for each in near.differences))
        elif self.node:
            detail += f" Node {self.node} had the pages."
        elif self.reason in UNEXPLAINED - {Reason.NOT_STORED}:
            detail += f" An engine of the other layout {verb} the pages."
        if self.is_guess:
            detail += " The prompt may also be new."
        miss = pb.Miss(reason=self.reason, num_tokens=num_tokens, detail=detail, remedy=remedy)
        miss.MergeFrom(pb.Miss(near_miss=near, unproven=self.is_guess))
        if self.lost_at:
            miss.loss_time.FromSeconds(int(self.lost_at))
        return miss
