"""The staged copy that GPUs and NPUs share.

For a save, a kernel gathers blocks into a staging buffer on the device, and the buffer then crosses
the bus in a few large transfers. A load does the reverse.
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
"""The size of each staging buffer on the device.

It is large enough to keep the bus busy: PCIe 5 moves this much in a third of a millisecond, which
is several times as long as the CPU takes to queue the next buffer's copy.
"""


class CopyStream(NamedTuple):
    """A stream, and the address of the staging buffer that only this stream uses."""

    stream: Any
    buffer: int


class UploadedCopy(NamedTuple):
    """A `CoalescedCopy` (a part of a block that is contiguous on the host), together with its table
    of byte ranges, uploaded to the device for the kernel to read.
    """

    region: CoalescedCopy
    rows: torch.Tensor
    """The table of byte ranges that the gather/scatter kernel moves for one block (`region.rows`),
    copied to device memory.
    """


class KernelTables(NamedTuple):
    """The tables that the gather/scatter kernel reads in order to move the same contiguous host
    range (`region`) of each of several blocks.
    """

    region: CoalescedCopy
    rows: torch.Tensor
    """The table of byte ranges that the gather/scatter kernel moves for each block (`region.rows`),
    copied to device memory.
    """
    blocks: torch.Tensor
    """A device tensor with a row for each block: its id, and the byte position of its data. Adding
    a launch's `shift` to the position gives the address that the kernel reads or writes.
    """
    blocks_on_host: Addresses


class StagedDevice(StreamedDevice):
    """A device that copies through staging buffers. Loads and saves each have two `CopyStream`s.

    Batches alternate between the two, so one batch's kernel runs while the other batch is on the
    bus. A buffer needs no lock or event, because only its own stream uses it.
    """

    def __init__(self, runtime: Any, device: torch.device, row_bytes: int) -> None:
        """Open the streams and buffers, and raise if a trial copy fails.

        `row_bytes` is the most that the kernel moves as one row.
        """
        self._row_bytes = row_bytes
        self._regions: dict[bool, WeakKeyDictionary[CopyPlan, list[UploadedCopy]]]
        self._regions = {is_load: WeakKeyDictionary() for is_load in (True, False)}
        self._block_tables: dict[bool, torch.Tensor] = {}
        super().__init__(runtime, device)
        # Allocate on another thread. On the engine's thread, the buffers could come from the memory
        # pool that the engine unmaps in sleep mode.
        with ThreadPoolExecutor(1, "ascend-store-device") as thread:
            thread.submit(self._open).result()

    def _open(self) -> None:
        self.enter()
        self._open_streams(num_streams=2)
        with self._runtime.stream(self._streams[True][0]):
            self._staging = torch.empty(2, 2, BUFFER_BYTES, dtype=torch.uint8, device=self._device)
            self._check_copies()

    def _check_copies(self) -> None:
        """Run an aligned and an unaligned trial copy.

        This also compiles every variant of the kernel, so that no engine step waits for the
        compiler.
        """
        for piece_bytes in (2 * self._row_bytes, 2 * self._row_bytes - 1):
            self._check_round_trip(piece_bytes)

    def _check_round_trip(self, piece_bytes: int) -> None:
        """Load one block of a tiny cache and save another, and verify both with torch's copy."""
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

    def _copy_streams(self, is_load: bool) -> Iterator[CopyStream]:
        """Return an endless iterator that alternates between the two streams of one direction."""
        first = self._staging.data_ptr()
        if is_load:
            first += self._staging.stride(0)
        return itertools.cycle(
            CopyStream(stream, first + i * self._staging.stride(1))
            for i, stream in enumerate(self._streams[is_load])
        )

    def _regions_of(self, plan: CopyPlan, is_load: bool) -> list[UploadedCopy]:
        """Return the parts of a block that are contiguous on the host under this plan, each with
        its kernel table on the device. The tables are uploaded once, and cached while the plan
        lives.
        """
        if (regions := self._regions[is_load].get(plan)) is None:
            found = coalesce(plan, is_load, self._row_bytes)
            regions = [UploadedCopy(region, self._upload(region.rows)) for region in found]
            self._regions[is_load][plan] = regions
        return regions

    def _upload_tables(
        self, parts: Iterable[tuple[UploadedCopy, Addresses, Addresses | None]], is_load: bool
    ) -> list[KernelTables]:
        """Send the block tables for all parts of one copy to the device, in a single transfer.

        Each element of `parts` is a region (a part of a block that is contiguous on the host), the
        block ids, and the address at which the kernel finds each block's region. If the addresses
        are None, the regions lie end to end, as `_stage` needs them.
        """
        regions, tables = [], []
        for uploaded, block_ids, positions in parts:
            if positions is None:
                positions = np.arange(len(block_ids)) * uploaded.region.size_bytes
            regions.append(uploaded)
            tables.append(np.stack([block_ids, positions], axis=1))
        # Keep a reference, since the tensor must outlive the kernels that will read it.
        self._block_tables[is_load] = whole = self._upload(np.concatenate(tables))
        on_device = torch.split(whole, [len(table) for table in tables])
        return [
            KernelTables(*uploaded, blocks, table)
            for uploaded, blocks, table in zip(regions, on_device, tables, strict=True)
        ]

    def _upload(self, table: Addresses) -> torch.Tensor:
        """Copy a table to the device, waiting only for the current stream.

        Every stream may read the table once this returns.
        """
        return torch.from_numpy(table).to(self._device)

    def _stage(
        self,
        tables: KernelTables,
        hosts: Addresses,
        is_load: bool,
        copy_streams: Iterator[CopyStream],
        is_one_allocation: bool = False,
    ) -> None:
        """Queue the kernels and transfers that copy one contiguous part of each block between the
        KV cache and the host addresses `hosts`, through the staging buffers.
        """
        for batch in find_batches(tables.region, hosts, BUFFER_BYTES, is_one_allocation):
            stream, buffer = next(copy_streams)
            with self._runtime.stream(stream):
                if not is_load:
                    self._move_rows(tables, batch.rows, buffer - batch.start, is_load)
                for host, offset, size_bytes in batch.transfers:
                    self._transfer(host, buffer + offset, size_bytes, is_load, stream)
                if is_load:
                    self._move_rows(tables, batch.rows, buffer - batch.start, is_load)

    @abstractmethod
    def _move_rows(self, tables: KernelTables, span: range, shift: int, is_load: bool) -> None:
        """Queue the gather/scatter kernel on the current stream. It moves the rows of `tables.rows`
        that are in `span`, which numbers the rows of all blocks end to end.

        Each row is copied between the KV cache and the address that is its block's position in
        `tables.blocks`, plus the row's offset, plus `shift`.
        """

    @abstractmethod
    def _transfer(
        self, host: int, device: int, size_bytes: int, is_load: bool, stream: Any
    ) -> None:
        """Queue one copy of `size_bytes` between the addresses `host` and `device` on `stream`. A
        load copies to the device, and a save copies to the host.
        """
