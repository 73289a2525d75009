"""Copies a KV cache on any torch device, using only ops that every device supports."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from ascend_store import hostcopy
from ascend_store.core.errors import UnsupportedError
from ascend_store.hostcopy import Addresses, Places
from ascend_store.worker.copy_plan import CopyPlan
from ascend_store.worker.devices.host_memory import map_host_memory
from ascend_store.worker.tensor_layout import BlockView

_STAGING_BYTES = 16 << 20
"""The most bytes of blocks that the portable device copies at a time. It is small, because the
engine leaves little device memory free.
"""


class PortableDevice:
    """The fallback `Device`. It gathers a batch of blocks by indexing, and transfers it at once."""

    method = "torch's indexing, the slow portable path"

    def __init__(self, groups: Sequence[Sequence[BlockView]]) -> None:
        (self._device,) = {view.bytes.device for views in groups for view in views}
        self._groups = groups
        try:
            self.mark()()
        except (RuntimeError, ValueError) as error:
            raise UnsupportedError(f"cannot order copies on {self._device}: {error}") from None

    @property
    def index(self) -> int | None:
        return self._device.index

    def enter(self) -> None:
        if self._device.type != "cpu":  # a new thread starts on device 0
            torch.accelerator.set_device_index(self._device)

    def allocate_host(self, num_bytes: int) -> memoryview:
        return map_host_memory(num_bytes)

    def register_host(self, address: int, size_bytes: int) -> bool:
        return False

    def unregister_host(self, address: int) -> None:
        """Do nothing, since this device registers no memory."""

    def mark(self) -> Callable[[], None]:
        if self._device.type == "cpu":
            return lambda: None
        event = torch.Event(self._device)
        event.record(torch.accelerator.current_stream(self._device))
        return event.synchronize

    def load(self, plan: CopyPlan, block_ids: Addresses, host_addresses: Addresses) -> None:
        views = self._groups[plan.group]
        with self._copying():
            for ids, blocks, staging in self._batches(views, block_ids, host_addresses):
                hostcopy.copy(_staging_places(staging, plan), plan.on_host(blocks), plan.sizes)
                parts = torch.split(staging.to(self._device), [v.block_bytes for v in views], 1)
                for (view, *_), part in zip(views, parts, strict=True):
                    view[ids] = part.reshape(-1, *view.shape[1:])

    def save(self, plan: CopyPlan, block_ids: Addresses, host_addresses: Addresses) -> None:
        views = self._groups[plan.group]
        with self._copying():
            for ids, blocks, staging in self._batches(views, block_ids, host_addresses):
                staging.copy_(torch.cat([view[ids].flatten(1) for view, *_ in views], 1))
                hostcopy.copy(plan.on_host(blocks), _staging_places(staging, plan), plan.sizes)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        """Bind this thread to the device, and on exit wait until the queued copies have ended."""
        self.enter()
        try:
            with torch.inference_mode():
                yield
        finally:
            self.mark()()

    def _batches(
        self, views: Sequence[BlockView], block_ids: Addresses, addresses: Addresses
    ) -> Iterator[tuple[torch.Tensor, Addresses, torch.Tensor]]:
        """Yield each batch's block ids, its host addresses, and a host staging tensor for it.

        All batches share one staging tensor, so it is valid only until the next batch.
        """
        block_bytes = sum(view.block_bytes for view in views)
        count = min(len(block_ids), max(1, _STAGING_BYTES // block_bytes))
        staging = torch.empty(count, block_bytes, dtype=torch.uint8, device="cpu")
        for start in range(0, len(block_ids), count):
            ids = torch.from_numpy(block_ids[start : start + count]).to(self._device)
            yield ids, addresses[start : start + count], staging[: len(ids)]


def _staging_places(staging: torch.Tensor, plan: CopyPlan) -> Places:
    """Return the address of each byte range that `plan` copies, within a host staging tensor that
    has one row for each block.
    """
    return Places.at(plan.starts, staging.data_ptr() + np.arange(len(staging)) * staging.shape[1])
