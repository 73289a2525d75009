"""Copies a KV cache that is in host memory, directly between its blocks and the pool."""

import os
from collections.abc import Callable

from ascend_store import hostcopy
from ascend_store.hostcopy import Addresses
from ascend_store.worker.copy_plan import CopyPlan
from ascend_store.worker.devices.host_memory import map_host_memory


class CpuDevice:
    """The `Device` for CPU tensors. Each load or save is one call of `hostcopy.copy`."""

    index = None
    method = "the compiled host copy" if hostcopy.IS_NATIVE else "memmove"

    def __init__(self, copy_threads: int) -> None:
        self._threads = min(copy_threads, len(os.sched_getaffinity(0)))
        self.are_saves_awaited = False
        """Whether a save may use as many threads as a load. By default it uses one, because no
        request waits for a save, and the engine needs the cores.
        """

    def enter(self) -> None:
        """Do nothing, since a thread needs no setup to use the CPU."""

    def allocate_host(self, num_bytes: int) -> memoryview:
        return map_host_memory(num_bytes)

    def register_host(self, address: int, size_bytes: int) -> bool:
        return False

    def unregister_host(self, address: int) -> None:
        """Do nothing, since this device registers no memory."""

    def mark(self) -> Callable[[], None]:
        return lambda: None  # CPU ops are synchronous, so there is nothing to wait for.

    def load(self, plan: CopyPlan, block_ids: Addresses, host_addresses: Addresses) -> None:
        targets, sources = plan.on_device(block_ids), plan.on_host(host_addresses)
        hostcopy.copy(targets, sources, plan.sizes, self._threads)

    def save(self, plan: CopyPlan, block_ids: Addresses, host_addresses: Addresses) -> None:
        targets, sources = plan.on_host(host_addresses), plan.on_device(block_ids)
        num_threads = self._threads if self.are_saves_awaited else 1
        hostcopy.copy(targets, sources, plan.sizes, num_threads)
