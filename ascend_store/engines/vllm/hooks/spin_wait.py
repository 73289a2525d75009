"""Makes vLLM's engine core and workers sleep between messages while they only wait for loads.

They exchange messages through shared memory, which each reader polls in a loop with `sched_yield`.
While nothing computes, that loop takes a whole core from the load that the engine is waiting for.
"""

import functools
import time

from ascend_store.engines.patching import Call
from ascend_store.engines.vllm.patches import new_patcher

_SLEEP_S = 0.0002

_num_idle_steps = 0
"""How many of the latest steps in this process only waited for loads."""


def on_step(is_idle: bool) -> None:
    """Note that a step begins. `is_idle` means that it computes nothing, and waits for a load."""
    global _num_idle_steps
    _num_idle_steps = _num_idle_steps + 1 if is_idle else 0
    if is_idle:
        _wrap_yield()


@functools.cache
def _wrap_yield() -> None:
    from vllm.distributed.device_communicators import shm_broadcast

    if hasattr(shm_broadcast, "sched_yield"):
        new_patcher().wrap(shm_broadcast, "shm_broadcast.sched_yield", _yield_or_sleep)


def _yield_or_sleep(sched_yield: Call) -> None:
    # A short load ends within its first step, and a sleep would only delay the news.
    if _num_idle_steps > 1:
        time.sleep(_SLEEP_S)
    else:
        sched_yield()
