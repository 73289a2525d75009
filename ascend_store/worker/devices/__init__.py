"""Copies blocks between a device and host memory. All device-specific copy code is here.

    Device                  the interface                               (this file)
      CpuDevice             one batched host copy                       (cpu.py)
      PortableDevice        torch indexing: slow, for any other device  (portable.py)
      StreamedDevice        private streams and host registration       (streamed.py)
        StagedDevice        a kernel gathers blocks in a staging buffer (staged.py)
          CudaDevice        NVIDIA GPUs                                 (cuda*.py)
          NpuDevice         Ascend NPUs                                 (npu*.py)

`coalescing` plans a staged copy's transfers. To add a fast path for a new accelerator, subclass
`StagedDevice` and list the class in `_STREAMED_DEVICES`.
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

_STREAMED_DEVICES = {"cuda": ("cuda", "CudaDevice"), "npu": ("npu", "NpuDevice")}
"""Maps a torch device type to the names of the module and the class that copy on it. The modules
are imported on demand, because each needs its device's libraries.
"""


class Device(HostAllocator, Protocol):
    """Copies blocks between one rank's KV cache and host memory.

    In `load` and `save`, `host_addresses[b, s]` is the host address of block `block_ids[b]` in the
    shard `plan.sources[s]`. When either method returns or raises, no part of the copy is still
    running.
    """

    @property
    def method(self) -> str:
        """A short description of how this device copies, which is shown to the operator."""

    def mark(self) -> Callable[[], None]:
        """Return a function that blocks until the device has finished the work queued so far.

        Call `mark` on the engine's thread. Any thread may call the function that it returns.
        """

    def load(self, plan: CopyPlan, block_ids: Addresses, host_addresses: Addresses) -> None:
        """Copy blocks from host memory into the cache."""

    def save(self, plan: CopyPlan, block_ids: Addresses, host_addresses: Addresses) -> None:
        """Copy blocks from the cache to host memory."""


def open_device(groups: Sequence[Sequence[BlockView]], copy_threads: int) -> Device:
    """Return the fastest `Device` for these tensors, or raise `UnsupportedError`."""
    devices = {view.bytes.device for views in groups for view in views}
    if all(device.type == "cpu" for device in devices):
        return CpuDevice(copy_threads)
    if len(devices) != 1:
        names = ", ".join(sorted(map(str, devices)))
        raise UnsupportedError(f"one rank's cache is on several devices: {names}")
    return _streamed(*devices) or PortableDevice(groups)


def open_by_address(device: torch.device, copy_threads: int) -> Device:
    """Return a `Device` that copies by raw address, or raise `UnsupportedError`.

    This never returns the portable device, which needs the tensors themselves.
    """
    if device.type == "cpu":
        return CpuDevice(copy_threads)
    if (opened := _streamed(device)) is None:
        raise UnsupportedError(f"cannot copy by address on {device}")
    return opened


@functools.cache
def _streamed(device: torch.device) -> Device | None:
    """Return the fast `Device` for an accelerator, or None if only the portable path works.

    A process has one per accelerator, because its streams and buffers are slow to create.
    """
    if device.type not in _STREAMED_DEVICES:
        return None
    module, name = _STREAMED_DEVICES[device.type]
    try:
        opened: Device = getattr(import_module(f"{__name__}.{module}"), name)(device)
    except Exception as error:  # a missing library, a missing compiler, an unknown driver
        if device.type == "npu":  # On an NPU, the portable path may overwrite other blocks.
            raise UnsupportedError(f"cannot copy between {device} and the host: {error}") from error
        logger.warning("copies on %s take the slow, portable path: %r", device, error)
        return None
    return opened
