"""The node, as the handlers of admin calls see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ascend_store.features.miss_analysis.request_log import RequestLog
from ascend_store.node.lease_scheduler import LeaseScheduler
from ascend_store.protocol import wire
from ascend_store.rules.store import RuleStore
from ascend_store.settings import Settings


class HandlerContext(NamedTuple):
    name: str
    settings: Settings
    tiers: LeaseScheduler
    rules: RuleStore
    journal: RequestLog
    engines: Callable[[], list[wire.EngineInfo]]
    """Those that are attached."""
    status: Callable[[], dict[str, Any]]
