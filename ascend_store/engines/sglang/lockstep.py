"""Helpers for code on SGLang's scheduler thread, where the ranks of a group take the same steps."""

from collections.abc import Callable
from typing import Any, TypeVar

from ascend_store.engines.patching import Call, wrap

T = TypeVar("T")


def is_built(scheduler: Any) -> bool:
    """A storage backend that the command line names is made before much of the scheduler."""
    return not scheduler.is_initializing


def once_built(scheduler: Any, then: Callable[[], None]) -> None:
    """Call `then` now, or as the last step of the scheduler's constructor if that still runs."""

    def build(method: Call, *args: object, **kwargs: object) -> Any:
        then()
        return method(*args, **kwargs)

    if is_built(scheduler):
        then()
    else:
        wrap(scheduler, "init_startup_timing_summary", build)


def on_receive(scheduler: Any, then: Callable[[list[Any]], None]) -> None:
    """Call `then` in each step with the requests that have just come, before any is dispatched.

    The ranks that divide a page get equal lists. What `then` adds to the list is dispatched too,
    and is passed on to the later pipeline stages.
    """
    scheduler.request_receiver = _Receiver(scheduler.request_receiver, then)


class _Receiver:
    """Stands in for SGLang's receiver of requests, which is frozen and so cannot be wrapped."""

    def __init__(self, receiver: Any, then: Callable[[list[Any]], None]) -> None:
        self._receiver, self._then = receiver, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._receiver, name)

    def recv_requests(self, *args: object, **kwargs: object) -> list[Any]:
        received = list(self._receiver.recv_requests(*args, **kwargs))
        self._then(received)
        return received


def gather(value: T, group: Any = None) -> list[T]:
    """Return the value of each rank in a group, by default of the ranks that divide a page."""
    from sglang.srt.runtime_context import get_parallel

    group = group or get_parallel().attn_tp_group
    return [value] if group.world_size == 1 else list(group.all_gather_object(value))
