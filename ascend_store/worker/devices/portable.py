"""A cache on any torch device, moved with operations that every device has."""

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
"""The engine leaves little of the device's memory free."""


class PortableDevice:
    """Gathers some blocks of all layers on the device, and crosses the bus once for them."""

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
        """Nothing is ever registered."""

    def mark(self) -> Callable[[], None]:
        if self._device.type == "cpu":
            return lambda: None
        event = torch.Event(self._device)
        event.record(torch.accelerator.current_stream(self._device))
        return event.synchronize

    def load(self, plan: CopyPlan, block_ids: Addresses, stored: Addresses) -> None:
        views = self._groups[plan.group]
        with self._copying():
            for ids, blocks, staging in self._batches(views, block_ids, stored):
                hostcopy.copy(_staged(staging, plan), plan.on_host(blocks), plan.sizes)
                parts = torch.split(staging.to(self._device), [v.block_bytes for v in views], 1)
                for (view, *_), part in zip(views, parts, strict=True):
                    view[ids] = part.reshape(-1, *view.shape[1:])

    def save(self, plan: CopyPlan, block_ids: Addresses, stored: Addresses) -> None:
        views = self._groups[plan.group]
        with self._copying():
            for ids, blocks, staging in self._batches(views, block_ids, stored):
                staging.copy_(torch.cat([view[ids].flatten(1) for view, *_ in views], 1))
                hostcopy.copy(plan.on_host(blocks), _staged(staging, plan), plan.sizes)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        self.enter()
        try:
            with torch.inference_mode():
                yield
        finally:
            self.mark()()

    def _batches(
        self, views: Sequence[BlockView], block_ids: Addresses, addresses: Addresses
    ) -> Iterator[tuple[torch.Tensor, Addresses, torch.Tensor]]:
        block_bytes = sum(view.block_bytes for view in views)
        count = min(len(block_ids), max(1, _STAGING_BYTES // block_bytes))
        staging = torch.empty(count, block_bytes, dtype=torch.uint8, device="cpu")
        for start in range(0, len(block_ids), count):
            ids = torch.from_numpy(block_ids[start : start + count]).to(self._device)
            yield ids, addresses[start : start + count], staging[: len(ids)]


def _staged(staging: torch.Tensor, plan: CopyPlan) -> Places:
    return Places.at(plan.starts, staging.data_ptr() + np.arange(len(staging)) * staging.shape[1])
