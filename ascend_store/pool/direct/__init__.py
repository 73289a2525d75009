"""Direct transfer: the worker's half of the pool, with a backend's client inside the engine."""

from ascend_store.pool.direct.memory import DirectMemory

__all__ = ["DirectMemory"]
