"""The type of a handler: a function or generator that answers one admin call on one node."""

from collections.abc import Callable, Generator
from enum import Enum, auto
from typing import Any, TypeVar

from google.protobuf.message import Message

from ascend_store.admin.messages import HandlerCall
from ascend_store.core.namespace import HashedPrompt

T = TypeVar("T")


class Yield(Enum):
    """The reason for which a handler gives up the node's thread."""

    MORE = auto()
    """The handler has worked for about 2 ms and has more to do. It is resumed once the node has
    handled the engines' messages.
    """
    WAIT = auto()
    """The handler is waiting, for example for a lower tier, and polls at the loop's next turn."""


Task = Generator[Yield, None, T]
"""A handler in progress. The generator is closed if the call is cancelled."""
Result = Message | list[HashedPrompt]
Handler = Callable[[Any, HandlerCall], Result | Task[Result]]
"""Takes the API's request, and returns this node's part of the response or raises `RpcError`."""
