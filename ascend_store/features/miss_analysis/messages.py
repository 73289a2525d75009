"""Converts the plain types of miss analysis to the admin API's protobuf messages."""

from ascend_store.core.reasons import ADVICE, Reason
from ascend_store.features.miss_analysis.causes import UNEXPLAINED, MissCause
from ascend_store.features.miss_analysis.similar_namespaces import NearMiss
from ascend_store.v1 import admin_pb2 as pb


def near_miss_message(near_miss: NearMiss) -> pb.NearMiss:
    """Convert a `NearMiss`, which names a similar namespace and the settings in which it differs,
    to the admin API's protobuf message.
    """
    differences = [pb.Difference(**each._asdict()) for each in near_miss.differences]
    return pb.NearMiss(namespace=near_miss.namespace, differences=differences)


def miss_message(cause: MissCause, num_tokens: int) -> pb.Miss:
    """Return the API's report of tokens that missed, with an explanation and a remedy."""
    detail, remedy = ADVICE[cause.reason]
    if cause.shed_for:
        detail = f"{detail} {ADVICE[cause.shed_for].detail}"
        remedy = ADVICE[cause.shed_for].remedy
    verb = "may have" if cause.is_guess else "had"
    near_miss = cause.near_miss
    if near_miss:
        fields = ", ".join(each.field for each in near_miss.differences)
        place = f" on node {cause.node}" if cause.node else ""
        detail += (
            f" Namespace {near_miss.namespace} {verb} the pages{place}. It differs in {fields}."
        )
        remedy = " ".join(dict.fromkeys(each.remedy for each in near_miss.differences))
    elif cause.node:
        detail += f" Node {cause.node} had the pages."
    elif cause.reason in UNEXPLAINED - {Reason.NOT_STORED}:
        detail += f" An engine of the other layout {verb} the pages."
    if cause.is_guess:
        detail += " The prompt may also be new."
    miss = pb.Miss(
        reason=cause.reason,
        num_tokens=num_tokens,
        detail=detail,
        remedy=remedy,
        near_miss=near_miss_message(near_miss) if near_miss else None,
        unproven=cause.is_guess,
    )
    if cause.lost_at:
        miss.loss_time.FromSeconds(int(cause.lost_at))
    return miss
