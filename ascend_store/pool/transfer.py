"""Which implementation of the worker's half of the pool an engine gets."""

from ascend_store.backend.tiers import direct_driver
from ascend_store.core.pinning import HostAllocator
from ascend_store.core.pool import PoolMemory
from ascend_store.pool.direct import DirectMemory
from ascend_store.pool.memory_client import MemoryClient
from ascend_store.settings import Settings


def open_memory(
    settings: Settings, device: HostAllocator, num_local_ranks: int, engine: str = ""
) -> PoolMemory:
    """`engine` tells this engine's ranks from the others of their node."""
    memory = (
        DirectMemory(settings, driver, device, num_local_ranks, engine)
        if (driver := direct_driver(settings))
        else MemoryClient(settings, num_local_ranks)
    )
    memory.start()
    return memory
