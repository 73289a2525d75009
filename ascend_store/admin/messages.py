"""Between a node and its admin process, which are always of the same release.

The API's own messages pass through as they are, so there is one schema.
"""

from collections.abc import Sequence
from typing import Any, Literal

from ascend_store.core.errors import StoreError
from ascend_store.core.namespace import HashedPrompt
from ascend_store.protocol.wire import FatalError, Message

Code = Literal[
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "FAILED_PRECONDITION",
    "RESOURCE_EXHAUSTED",
    "UNAVAILABLE",
    "DEADLINE_EXCEEDED",
    "INTERNAL",
    "UNIMPLEMENTED",
    "UNAUTHENTICATED",
    "PERMISSION_DENIED",
]


class RpcError(StoreError):
    """A call fails with this gRPC status."""

    def __init__(self, code: Code, text: str) -> None:
        super().__init__(text)
        self.code = code


class StartAdmin(Message, kw_only=True):
    settings: dict[str, Any]
    """With `node_name`, `state_dir` and `admin_dir` filled in."""
    node_pid: int


class AdminStatus(Message, kw_only=True):
    """The admin process's part of the node's status, at first and whenever it changes."""

    status: dict[str, Any]


class HandlerCall(Message, kw_only=True):
    method: str
    """Of `AdminService`, or one of the desk's own."""
    request: bytes = b""
    """With no `prompt`, but for its `request_id`."""
    prompts: Sequence[HashedPrompt] = ()
    """The prompt in each namespace that it may mean."""
    author: str = ""


class CancelCall(Message):
    """Nobody waits for the call of this id any more."""


class HandlerReply(Message, kw_only=True):
    response: bytes = b""
    prompts: Sequence[HashedPrompt] = ()
    code: Code | None = None
    error: str = ""


class RulesChanged(Message, kw_only=True):
    """Either side's news, as serialised `Rule`s. A call's own come before its answer."""

    rules: list[bytes]
    is_current: bool = False
    """All have now been sent: the node's to a new admin process, or the fleet's to the node."""


class NodeFaults(Message, kw_only=True):
    """All that was deleted under the node and cannot be restored. Any fault fails the probes."""

    faults: list[str]


ToAdmin = StartAdmin | HandlerReply | RulesChanged | NodeFaults
ToNode = AdminStatus | HandlerCall | CancelCall | RulesChanged | FatalError
