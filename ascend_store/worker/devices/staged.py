"""How GPUs and NPUs copy: a kernel gathers blocks into a staging buffer on the device, and that
crosses the bus in large transfers. A load is the reverse.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ascend_store.hostcopy import Addresses
from ascend_store.worker.copy_plan import CopyPlan, CopySource
from ascend_store.worker.devices.coalescing import CoalescedCopy, coalesce, find_batches
from ascend_store.worker.devices.streamed import DriverError, StreamedDevice

BUFFER_BYTES = 16 << 20
"""A third of a millisecond on PCIe 5, which is several times what it takes to queue a batch."""


class CopyStream(NamedTuple):
    """A stream, and the address of the staging buffer that only this stream uses."""

    stream: Any
    buffer: int


class UploadedCopy(NamedTuple):
    region: CoalescedCopy
    rows: torch.Tensor
    """`region.rows`, on the device."""


class KernelTables(NamedTuple):
    """What a kernel needs to move one region of some blocks."""

    region: CoalescedCopy
    rows: torch.Tensor
    """`region.rows`, on the device."""
    blocks: torch.Tensor
    """For each block, its id and the position of its region. This is on the device."""
    blocks_on_host: Addresses


class StagedDevice(StreamedDevice):
    """Loads have two lanes, and so have saves.

    Batches take turns between the two, so one's kernel runs while the other's bytes are on the bus,
    and the order within a stream is all that guards its buffer.
    """

    def __init__(self, runtime: Any, device: torch.device, row_bytes: int) -> None:
        """`row_bytes` is the most that the kernel moves as one row. Raises if copies are wrong."""
        self._row_bytes = row_bytes
        self._regions: dict[bool, WeakKeyDictionary[CopyPlan, list[UploadedCopy]]]
        self._regions = {is_load: WeakKeyDictionary() for is_load in (True, False)}
        self._block_tables: dict[bool, torch.Tensor] = {}
        super().__init__(runtime, device)
        # On the engine's thread, the buffers could come from memory that it gives up in a sleep.
        with ThreadPoolExecutor(1, "ascend-store-device") as thread:
            thread.submit(self._open).result()

    def _open(self) -> None:
        self.enter()
        self._open_streams(num_streams=2)
        with self._runtime.stream(self._streams[True][0]):
            self._staging = torch.empty(2, 2, BUFFER_BYTES, dtype=torch.uint8, device=self._device)
            self._check_copies()

    def _check_copies(self) -> None:
        """This also compiles each variant of the kernel, so that no step has to wait for one."""
        for piece_bytes in (2 * self._row_bytes, 2 * self._row_bytes - 1):
            self._check_round_trip(piece_bytes)

    def _check_round_trip(self, piece_bytes: int) -> None:
        """Load one of three blocks of two layers, and save another. torch's copy is the judge."""
        random = np.random.default_rng()
        expected = random.integers(256, size=(2, 3, piece_bytes), dtype=np.uint8)
        cache = torch.from_numpy(expected.copy()).to(self._device)
        loaded, saved = random.integers(256, size=(2, 2, piece_bytes), dtype=np.uint8)
        offsets, sizes = np.array([0, piece_bytes]), np.full(2, piece_bytes)
        plan = CopyPlan(
            group=0,
            sources=(CopySource(0, (), 2 * piece_bytes),),
            starts=offsets,
            addresses=cache.data_ptr() + 3 * offsets,
            block_strides=sizes,
            source_ids=np.zeros_like(offsets),
            offsets=offsets,
            sizes=sizes,
        )
        self.load(plan, np.array([1]), np.array([[loaded.ctypes.data]]))
        self.save(plan, np.array([2]), np.array([[saved.ctypes.data]]))
        expected[:, 1] = loaded
        if (cache.cpu().numpy() != expected).any() or (saved != expected[:, 2]).any():
            raise DriverError("a trial copy gave wrong bytes")

    def _lanes(self, is_load: bool) -> Iterator[CopyStream]:
        """Return the lanes of loads or of saves, taking turns for ever."""
        first = self._staging.data_ptr() + is_load * self._staging.stride(0)
        return itertools.cycle(
            CopyStream(stream, first + i * self._staging.stride(1))
            for i, stream in enumerate(self._streams[is_load])
        )

    def _regions_of(self, plan: CopyPlan, is_load: bool) -> list[UploadedCopy]:
        if (regions := self._regions[is_load].get(plan)) is None:
            found = coalesce(plan, is_load, self._row_bytes)
            regions = [UploadedCopy(region, self._upload(region.rows)) for region in found]
            self._regions[is_load][plan] = regions
        return regions

    def _upload_tables(
        self, parts: Iterable[tuple[UploadedCopy, Addresses, Addresses | None]], is_load: bool
    ) -> list[KernelTables]:
        """Send the block tables for all parts of one copy to the device, in a single transfer.

        A part is a region, block ids, and the addresses at which the kernel finds each block's
        region. Without addresses the regions lie end to end, as `_stage` needs them.
        """
        regions, tables = [], []
        for uploaded, block_ids, positions in parts:
            if positions is None:
                positions = np.arange(len(block_ids)) * uploaded.region.size_bytes
            regions.append(uploaded)
            tables.append(np.stack([block_ids, positions], axis=1))
        # The tensor must outlive the kernels, which are still to be queued.
        self._block_tables[is_load] = whole = self._upload(np.concatenate(tables))
        on_device = torch.split(whole, [len(table) for table in tables])
        return [
            KernelTables(*uploaded, blocks, table)
            for uploaded, blocks, table in zip(regions, on_device, tables, strict=True)
        ]

    def _upload(self, table: Addresses) -> torch.Tensor:
        """This waits for the current stream alone. Afterwards every stream may read the table."""
        return torch.from_numpy(table).to(self._device)

    def _stage(
        self,
        tables: KernelTables,
        hosts: Addresses,
        is_load: bool,
        lanes: Iterator[CopyStream],
        is_one_allocation: bool = False,
    ) -> None:
        """Queue the kernels and transfers that move a region of some blocks from or to `hosts`."""
        for batch in find_batches(tables.region, hosts, BUFFER_BYTES, is_one_allocation):
            stream, buffer = next(lanes)
            with self._runtime.stream(stream):
                if not is_load:
                    self._move_rows(tables, batch.rows, buffer - batch.start, is_load)
                for host, offset, size_bytes in batch.transfers:
                    self._transfer(host, buffer + offset, size_bytes, is_load, stream)
                if is_load:
                    self._move_rows(tables, batch.rows, buffer - batch.start, is_load)

    @abstractmethod
    def _move_rows(self, tables: KernelTables, span: range, shift: int, is_load: bool) -> None:
        """Queue, on the current stream, a span of the rows of all blocks end to end.

        The rows move between the cache and each block's position plus `shift`.
        """

    @abstractmethod
    def _transfer(
        self, host: int, device: int, size_bytes: int, is_load: bool, stream: Any
    ) -> None:
        """Queue one copy over the bus."""
