"""Which implementation of the worker's half of the pool an engine gets."""

from ascend_store.core.pool import Pinner, PoolMemory
from ascend_store.pool.memory_client import MemoryClient
from ascend_store.settings import Settings


def open_memory(settings: Settings, device: Pinner, num_local_ranks: int) -> PoolMemory:
    memory = MemoryClient(settings, num_local_ranks)
    memory.start()
    return memory
