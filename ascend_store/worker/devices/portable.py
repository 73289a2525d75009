"""A cache on any torch device, moved with operations that every device has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from ascend_store import hostcopy
from ascend_store.core.errors import UnsupportedError
from ascend_store.hostcopy import Addresses
from ascend_store.worker.layout import BlockView

_STAGING_BYTES = 16 << 20
"""The engine leaves little of the device's memory free."""


class PortableDevice:
    """Gathers some blocks of all layers on the device, and crosses the bus once for them."""

    def __init__(self, groups: Sequence[Sequence[BlockView]]) -> None:
        devices = {view.bytes.device for views in groups for view in views}
        if len(devices) != 1:
            names = ", ".join(sorted(map(str, devices)))
            raise UnsupportedError(f"one rank's cache is on several devices: {names}")
        (self._device,) = devices
        self._groups = groups
        try:
            self.mark()()
        except (RuntimeError, ValueError) as error:
            raise UnsupportedError(f"cannot order copies on {self._device}: {error}") from None

    def mark(self) -> Callable[[], None]:
        if self._device.type == "cpu":
            return lambda: None
        event = torch.Event(self._device)
        event.record(torch.accelerator.current_stream(self._device))
        return event.synchronize

    def load(self, group: int, block_ids: Addresses, addresses: Addresses) -> None:
        views = self._groups[group]
        with self._copying():
            for ids, stored, staging in self._batches(views, block_ids, addresses):
                hostcopy.copy(*_rows(staging, stored))
                parts = torch.split(staging.to(self._device), [v.block_bytes for v in views], 1)
                for (view, _), part in zip(views, parts, strict=True):
                    view[ids] = part.reshape(-1, *view.shape[1:])

    def save(self, group: int, block_ids: Addresses, addresses: Addresses) -> None:
        views = self._groups[group]
        with self._copying():
            for ids, stored, staging in self._batches(views, block_ids, addresses):
                staging.copy_(torch.cat([view[ids].flatten(1) for view, _ in views], 1))
                staged, stored, size = _rows(staging, stored)
                hostcopy.copy(stored, staged, size)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        if self._device.type != "cpu":  # a new thread starts on device 0
            torch.accelerator.set_device_index(self._device)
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


def _rows(staging: torch.Tensor, stored: Addresses) -> tuple[Addresses, Addresses, Addresses]:
    size = staging.shape[1]
    return staging.data_ptr() + np.arange(len(stored)) * size, stored, np.array(size)
