"""Every call that the desk answers."""

from functools import partial
from typing import Any

from ascend_store.admin.handlers import invalidation, pages, prompts, status, tiers
from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.pins import PinManager
from ascend_store.admin.handlers.task import Handler, Result, Task
from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.features.capacity import handlers as requests
from ascend_store.features.capacity.workload_sampler import WorkloadSampler
from ascend_store.features.miss_analysis import handlers as explain
from ascend_store.node.feature_guard import FeatureGuard


def all_handlers(
    node: HandlerContext, pins: PinManager, demand: WorkloadSampler
) -> dict[str, Handler]:
    handlers = pins.handlers() | requests.handlers(node, demand)
    for part in (explain, invalidation, tiers, pages, prompts, status):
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
    node_name: str, feature: FeatureGuard, handler: Handler, request: Any, call: HandlerCall
) -> Result | Task[Result]:
    """Refuse a call whose feature has failed, since an empty answer would pass for a true one."""
    if not feature.is_on:
        raise RpcError(
            "FAILED_PRECONDITION",
            f"the feature {feature.name} has failed on node {node_name}, and is off until that "
            "node restarts: its log has the traceback",
        )
    return handler(request, call)
