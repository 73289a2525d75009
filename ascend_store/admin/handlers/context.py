"""The parts of the node that the handlers of admin calls may use."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.node import Node
from ascend_store.protocol import wire
from ascend_store.rules.store import RuleStore
from ascend_store.settings import Settings


class EventPosition(Protocol):
    """A position in the stream of a node's page events (pages stored and removed).

    A list of pages carries this position, so that a client can watch the changes from there on.
    """

    stream_id: str
    """A random id, which changes at each restart of the node."""
    sequence: int
    """The number of the latest event."""


class HandlerContext(NamedTuple):
    """Gives a handler access to its node. It may only be used on the node's thread."""

    name: str
    """The node's name."""
    settings: Settings
    node: Node
    rules: RuleStore
    events: EventPosition
    status: Callable[[], dict[str, Any]]
    clock: Callable[[], float] = time.monotonic
    """The monotonic clock by which handlers set their deadlines."""

    @property
    def memory(self) -> MemoryTier:
        return self.node.memory

    def engines(self) -> list[wire.EngineInfo]:
        """Return the descriptions of the engines that are attached."""
        return self.node.sessions.descriptions()
