"""Chooses between the two implementations of `TransferClient`."""

from ascend_store.pool_client.direct import DirectTransferClient
from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.protocol.clients import TransferClient
from ascend_store.protocol.host_memory import HostAllocator
from ascend_store.settings import Settings
from ascend_store.storage.tier_config import direct_driver


def open_transfer_client(
    settings: Settings, device: HostAllocator, num_local_ranks: int, engine: str = ""
) -> TransferClient:
    """Return a started `TransferClient` for these settings.

    `engine` is an id that distinguishes this engine's ranks from the node's other ranks.
    """
    memory = (
        DirectTransferClient(settings, driver, device, num_local_ranks, engine)
        if (driver := direct_driver(settings))
        else NodeTransferClient(settings, num_local_ranks)
    )
    memory.start()
    return memory
