"""Every call that the desk answers."""

from functools import partial
from typing import Any

from ascend_store.node.demand import Demand
from ascend_store.node.desk import explain, invalidations, lower, pages, prompts, requests, status
from ascend_store.node.desk.context import Context
from ascend_store.node.desk.messages import Call, RefusalError
from ascend_store.node.desk.pins import Pins
from ascend_store.node.desk.work import Handler, Result, Work
from ascend_store.node.features import Feature


def all_handlers(node: Context, pins: Pins, demand: Demand) -> dict[str, Handler]:
    handlers = pins.handlers() | requests.handlers(node, demand)
    for part in (explain, invalidations, lower, pages, prompts, status):
        handlers |= part.handlers(node)
    features = node.tiers.memory.features
    for feature, methods in (
        (features.miss_analysis, ("Explain", "SummarizeMisses", "ListRequests", "FindRequest")),
        (features.estimates, ("TraceRequests",)),
        (features.events, ("WatchEvents",)),
        (features.pins, ("Pin", "Unpin")),
    ):
        for method in methods:
            handlers[method] = partial(_refuse_if_off, node.name, feature, handlers[method])
    return handlers


def _refuse_if_off(
    node_name: str, feature: Feature, handler: Handler, request: Any, call: Call
) -> Result | Work[Result]:
    """Refuse a call whose feature has failed, since an empty answer would pass for a true one."""
    if not feature.is_on:
        raise RefusalError(
            "FAILED_PRECONDITION",
            f"the feature {feature.name} has failed on node {node_name}, and is off until that "
            "node restarts: its log has the traceback",
        )
    return handler(request, call)
