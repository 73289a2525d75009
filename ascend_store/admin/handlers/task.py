"""What a call's handler is."""

from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import Any, TypeVar

from google.protobuf.message import Message

from ascend_store.admin.messages import HandlerCall
from ascend_store.core.namespace import HashedPrompt

T = TypeVar("T")


class Yield(Enum):
    MORE = auto()
    """It has more to do, once the engines have had their turn. A slice takes about 2 ms."""
    WAIT = auto()
    """It waits for the tiers, and looks again at the node's next turn."""


Task = Generator[Yield, None, T]
"""It is closed if its caller gives up."""
Result = Message | list[HashedPrompt]
Handler = Callable[[Any, HandlerCall], Result | Task[Result]]
"""Takes the API's request, and gives this node's part of its response. Raises `RpcError`."""
