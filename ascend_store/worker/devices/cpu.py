"""A cache in host memory: one batched copy, straight between the blocks and the pool."""

import os
from collections.abc import Callable

from ascend_store import hostcopy
from ascend_store.hostcopy import Addresses
from ascend_store.worker.copy_plan import CopyPlan
from ascend_store.worker.devices.host_memory import map_host_memory


class CpuDevice:
    index = None
    method = "the compiled host copy" if hostcopy.IS_NATIVE else "memmove"

    def __init__(self, copy_threads: int) -> None:
        self._load_threads = min(copy_threads, len(os.sched_getaffinity(0)))

    def enter(self) -> None:
        """Every thread is on it."""

    def allocate_host(self, num_bytes: int) -> memoryview:
        return map_host_memory(num_bytes)

    def register_host(self, address: int, size_bytes: int) -> bool:
        return False

    def unregister_host(self, address: int) -> None:
        """Nothing is ever registered."""

    def mark(self) -> Callable[[], None]:
        return lambda: None  # a CPU has no queue: what was called has run

    def load(self, plan: CopyPlan, block_ids: Addresses, stored: Addresses) -> None:
        targets, sources = plan.on_device(block_ids), plan.on_host(stored)
        hostcopy.copy(targets, sources, plan.sizes, self._load_threads)

    def save(self, plan: CopyPlan, block_ids: Addresses, stored: Addresses) -> None:
        # On one thread: nobody waits for a save, and the engine needs the cores.
        hostcopy.copy(plan.on_host(stored), plan.on_device(block_ids), plan.sizes)
