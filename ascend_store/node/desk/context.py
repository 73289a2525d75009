"""The node, as the handlers of admin calls see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ascend_store.core.rules import Rules
from ascend_store.node.journal import Journal
from ascend_store.node.tiers import Tiers
from ascend_store.pool import wire
from ascend_store.settings import Settings


class Context(NamedTuple):
    name: str
    settings: Settings
    tiers: Tiers
    rules: Rules
    journal: Journal
    engines: Callable[[], list[wire.Describe]]
    """Those that are attached."""
    status: Callable[[], dict[str, Any]]
