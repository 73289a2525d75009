"""Helpers for SGLang's scheduler thread, on which the ranks of a group run in lockstep."""

from typing import Any, TypeVar

T = TypeVar("T")


def is_built(scheduler: Any) -> bool:
    """Return whether the scheduler's constructor has ended.

    A backend that is given on the command line is created during that constructor, when much of the
    scheduler does not exist yet.
    """
    return not scheduler.is_initializing


def gather(value: T, group: Any = None) -> list[T]:
    """Return every rank's value. The group defaults to the ranks that divide a page.

    This is a collective, so all ranks of the group must call it in the same step.
    """
    from sglang.srt.runtime_context import get_parallel

    group = group or get_parallel().attn_tp_group
    return [value] if group.world_size == 1 else list(group.all_gather_object(value))
