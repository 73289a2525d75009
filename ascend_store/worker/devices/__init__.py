"""Moves blocks between a device and host memory. Nothing else differs between devices.

`cpu` copies directly. `cuda` and `npu` build on `staged` (a kernel gathers blocks in a staging
buffer) and `streamed` (streams of our own, and host registration). `portable` is the slow fallback
for any other torch device. `coalescing` plans the transfers.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Protocol

import torch

from ascend_store.core.errors import UnsupportedError
from ascend_store.hostcopy import Addresses
from ascend_store.protocol.host_memory import HostAllocator
from ascend_store.worker.copy_plan import CopyPlan
from ascend_store.worker.devices.cpu import CpuDevice
from ascend_store.worker.devices.portable import PortableDevice
from ascend_store.worker.tensor_layout import BlockView

logger = logging.getLogger(__name__)

_STREAMED = {"cuda": ("cuda", "CudaDevice"), "npu": ("npu", "NpuDevice")}
"""By device type. Each imports what only a host with that device has."""


class Device(HostAllocator, Protocol):
    """`stored` has each block's host address in each of the plan's sources.

    When a copy returns or raises, nothing of it is still under way.
    """

    @property
    def method(self) -> str:
        """How it copies, in a few words for the operator."""

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the work queued so far. Call this on the engine's
        thread.
        """

    def load(self, plan: CopyPlan, block_ids: Addresses, stored: Addresses) -> None:
        """Copy blocks from host memory into the cache."""

    def save(self, plan: CopyPlan, block_ids: Addresses, stored: Addresses) -> None:
        """Copy blocks from the cache to host memory."""


def open_device(groups: Sequence[Sequence[BlockView]], copy_threads: int) -> Device:
    devices = {view.bytes.device for views in groups for view in views}
    if all(device.type == "cpu" for device in devices):
        return CpuDevice(copy_threads)
    if len(devices) != 1:
        names = ", ".join(sorted(map(str, devices)))
        raise UnsupportedError(f"one rank's cache is on several devices: {names}")
    return _streamed(*devices) or PortableDevice(groups)


def open_by_address(device: torch.device, copy_threads: int) -> Device:
    """For a cache whose tensors are not known. The portable path needs them."""
    if device.type == "cpu":
        return CpuDevice(copy_threads)
    if (opened := _streamed(device)) is None:
        raise UnsupportedError(f"cannot copy by address on {device}")
    return opened


@functools.cache
def _streamed(device: torch.device) -> Device | None:
    """One for the process, since its streams and buffers are slow to make."""
    if device.type not in _STREAMED:
        return None
    module, name = _STREAMED[device.type]
    try:
        opened: Device = getattr(import_module(f"{__name__}.{module}"), name)(device)
    except Exception as error:  # a missing library, a missing compiler, an unknown driver
        if device.type == "npu":  # there, the portable path's indexing may overwrite other blocks
            raise UnsupportedError(f"cannot copy between {device} and the host: {error}") from error
        logger.warning("copies on %s take the slow, portable path: %r", device, error)
        return None
    return opened
