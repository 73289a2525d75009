"""How blocks move between a device and host memory. Nothing else differs between devices."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ascend_store.core.pool import Pinner
from ascend_store.hostcopy import Addresses
from ascend_store.worker.devices.cpu import CpuDevice
from ascend_store.worker.devices.portable import PortableDevice
from ascend_store.worker.layout import BlockView
from ascend_store.worker.routes import Route


class Device(Pinner, Protocol):
    """`stored` has each block's host address in each of the route's sources.

    When a copy returns or raises, nothing of it is still under way.
    """

    def mark(self) -> Callable[[], None]:
        """Called on the engine's thread. The result waits for the work queued up to now."""

    def load(self, route: Route, block_ids: Addresses, stored: Addresses) -> None: ...

    def save(self, route: Route, block_ids: Addresses, stored: Addresses) -> None: ...


def open_device(groups: Sequence[Sequence[BlockView]], copy_threads: int) -> Device:
    if all(view.bytes.device.type == "cpu" for views in groups for view in views):
        return CpuDevice(copy_threads)
    return PortableDevice(groups)
