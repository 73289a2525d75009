"""Direct transfer: the worker's half of the pool, with a backend's client inside the engine."""

from ascend_store.pool_client.direct.transfer_client import DirectTransferClient

__all__ = ["DirectTransferClient"]
