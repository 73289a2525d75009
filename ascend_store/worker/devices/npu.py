"""A cache on an Ascend NPU.

Neither CANN nor torch can gather blocks in place of our kernel. CANN's batched copy is a loop of
single copies. torch's indexing takes a launch for each layer's K and V, and on a strided view it
may rewrite the whole view, over what the engine writes there meanwhile.
"""

import ctypes
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ascend_store import hostcopy
from ascend_store.hostcopy import Addresses, Places
from ascend_store.protocol.host_memory import REGISTER_BYTES
from ascend_store.worker.copy_plan import CopyPlan, CopySource
from ascend_store.worker.devices import staged
from ascend_store.worker.devices.npu_driver import NpuDriver
from ascend_store.worker.devices.staged import CopyStream, KernelTables, StagedDevice, UploadedCopy
from ascend_store.worker.devices.streamed import DriverError

logger = logging.getLogger(__name__)

_ROW_BYTES = 32 << 10
"""One head's K or V in a block of 128 tokens. A full staging buffer then has 512 rows."""
_SMALL_PIECE_BYTES = 16 << 10
_MIN_TRANSFER_BYTES = 4 << 20
"""A block of up to this size is never cut in two at the end of a registered piece."""
_MAX_THREADS = 4


class _Turn(NamedTuple):
    """The blocks that fill a bounce buffer once."""

    tables: KernelTables
    stored: Addresses


def _launch_kernel(*args: Any) -> None:
    from ascend_store.worker.devices import npu_kernel  # this fails without triton-ascend

    npu_kernel.launch(*args)


class NpuDevice(StagedDevice):
    """A block crosses the bus straight from or to the pool's memory if it can.

    Otherwise the CPU copies it through a bounce buffer, which is registered host memory of our own.
    `_needs_bounce` has the cases.
    """

    def __init__(
        self,
        device: torch.device,
        runtime: Any = None,
        driver: NpuDriver | None = None,
        launch: Callable[..., None] = _launch_kernel,
    ) -> None:
        if runtime is None:
            import torch_npu

            runtime = torch_npu.npu
        self._driver = driver or NpuDriver()
        self._launch: Callable[..., None] | None = launch
        # The way out where the kernel does worse than raise. It is no setting of an engine's,
        # since all engines and stores of a process share this device.
        if os.environ.get("ASCEND_STORE_NPU_KERNEL") == "0":
            self._launch = None
        self._host_allocations: list[range] = []
        self._bounce_buffers: dict[bool, np.ndarray] = {}
        self._packed_plans: WeakKeyDictionary[CopyPlan, CopyPlan] = WeakKeyDictionary()
        super().__init__(runtime, device, _ROW_BYTES)

    @property
    def method(self) -> str:
        if self._launch is None:
            return "a call to CANN for each piece and staging buffers, the slow path"
        return "a Triton kernel and staging buffers"

    def enter(self) -> None:
        super().enter()
        self._driver.relax_capture_mode()

    def allocate_host(self, num_bytes: int) -> memoryview:
        """On A2 and A3, CANN's transfer library registers only what `aclrtMallocHost` gave."""
        self.enter()
        try:
            address = self._driver.allocate_host(num_bytes)
        except DriverError as error:
            raise MemoryError(str(error)) from None
        self._host_allocations.append(range(address, address + num_bytes))
        self._record_registered(address, num_bytes)
        return memoryview((ctypes.c_uint8 * num_bytes).from_address(address)).cast("B")

    def register_host(self, address: int, size_bytes: int) -> bool:
        return self._is_one_allocation(np.array([address])) or super().register_host(
            address, size_bytes
        )

    def unregister_host(self, address: int) -> None:
        if not self._is_one_allocation(np.array([address])):
            super().unregister_host(address)

    def _is_one_allocation(self, addresses: Addresses) -> bool:
        """Return whether all of these lie in the memory from one call of `allocate_host`."""
        lowest, highest = int(addresses.min()), int(addresses.max())
        return any(lowest in each and highest in each for each in self._host_allocations)

    def _check_copies(self) -> None:
        try:
            super()._check_copies()
        except Exception as error:  # a missing triton-ascend, its compiler, or wrong bytes
            self._launch = None
            super()._check_copies()
            logger.warning(
                "copies on %s take a call to CANN for each piece, which is much slower, since "
                "their Triton kernel failed: %r",
                self._device,
                error,
            )

    def _new_stream(self, is_load: bool) -> Any:
        # Any other stream's handle and waits drain the engine's task queue, partly with the GIL.
        # torch-npu has four of these for each device, which is as many as we take.
        return self._runtime.SyncLaunchStream(self._device)

    def _queue(
        self, plan: CopyPlan, block_ids: Addresses, stored: Addresses, is_load: bool
    ) -> None:
        bounces = self._needs_bounce(plan, stored, is_load)
        direct, bounced = np.flatnonzero(~bounces), np.flatnonzero(bounces)
        regions = self._regions_of(plan, is_load) if len(direct) else []
        parts = [(region, block_ids[direct], None) for region in regions]
        batches: list[Addresses] = []
        if len(bounced):
            packed = self._packed_region(plan, is_load)
            per_turn = max(1, staged.BUFFER_BYTES // packed.region.size_bytes)
            batches = np.split(bounced, range(per_turn, len(bounced), per_turn))
            parts += [(packed, block_ids[batch], None) for batch in batches]

        all_tables, lanes = self._upload_tables(parts, is_load), self._lanes(is_load)
        is_one_allocation = self._is_one_allocation(stored)
        for tables in all_tables[: len(regions)]:
            hosts = tables.region.on_host(stored[direct])
            self._stage(tables, hosts, is_load, lanes, is_one_allocation)
        if batches:
            pairs = zip(all_tables[len(regions) :], batches, strict=True)
            self._bounce(plan, [_Turn(each, stored[at]) for each, at in pairs], is_load, lanes)

    def _needs_bounce(self, plan: CopyPlan, stored: Addresses, is_load: bool) -> np.ndarray:
        """Return for each block whether it must pass through a bounce buffer."""
        if is_load and self._needs_reordering(plan):
            return np.ones(len(stored), bool)
        bounces = np.zeros(len(stored), bool)
        if self._is_one_allocation(stored):
            return bounces
        for hosts, source in zip(stored.T, plan.sources, strict=True):
            # In memory that is not registered, CANN's copy is slow and blocks its caller.
            bounces |= ~self._are_registered(hosts, source.block_bytes)
            if source.block_bytes <= _MIN_TRANSFER_BYTES:
                # In a bounce buffer, several such blocks share one transfer and need no cut.
                bounces |= hosts % REGISTER_BYTES + source.block_bytes > REGISTER_BYTES
        return bounces

    def _needs_reordering(self, plan: CopyPlan) -> bool:
        """Return whether the CPU should pick this rank's bytes out of another layout's page.

        Such a page may consist mostly of other ranks' heads, which should not cross the bus. Its
        pieces may also be as small as one head of one token, and the kernel pays for each.
        """
        are_small = plan.sizes.mean() < _SMALL_PIECE_BYTES
        if are_small and 2 * len(self._packed_plan(plan).sizes) <= len(plan.sizes):
            return True
        return any(region.is_sparse for region, _ in self._regions_of(plan, is_load=True))

    def _packed_plan(self, plan: CopyPlan) -> CopyPlan:
        if (packed := self._packed_plans.get(plan)) is None:
            packed = self._packed_plans[plan] = _pack(plan)
        return packed

    def _packed_region(self, plan: CopyPlan, is_load: bool) -> UploadedCopy:
        (region,) = self._regions_of(self._packed_plan(plan), is_load)
        return region

    def _bounce(
        self, plan: CopyPlan, turns: Sequence[_Turn], is_load: bool, lanes: Iterator[CopyStream]
    ) -> None:
        """The CPU fills or empties one lane's bounce buffer while the other's is on the bus."""
        block_bytes, offsets = int(plan.sizes.sum()), plan.sizes.cumsum() - plan.sizes
        buffers = [(next(lanes), address) for address in self._bounce_buffers_for(plan, is_load)]
        # Nobody waits for a save, and the engine needs the cores.
        num_threads = min(_MAX_THREADS, len(os.sched_getaffinity(0))) if is_load else 1

        def slots(number: int) -> Addresses:
            return buffers[number % 2][1] + np.arange(len(turns[number].stored)) * block_bytes

        def copy_on_cpu(number: int) -> None:
            in_buffer = Places.at(offsets, slots(number))
            in_pool = plan.on_host(turns[number].stored)
            target, source = (in_buffer, in_pool) if is_load else (in_pool, in_buffer)
            hostcopy.copy(target, source, plan.sizes, num_threads)

        for number, turn in enumerate(turns):
            lane, _ = buffers[number % 2]
            if number >= 2:  # the buffer is still in use for the turn before the last
                lane.stream.synchronize()
                if not is_load:
                    copy_on_cpu(number - 2)
            if is_load:
                copy_on_cpu(number)
            self._stage(
                turn.tables, slots(number), is_load, itertools.repeat(lane), is_one_allocation=True
            )
        if not is_load:
            for number in range(len(turns))[-2:]:
                buffers[number % 2][0].stream.synchronize()
                copy_on_cpu(number)

    def _bounce_buffers_for(self, plan: CopyPlan, is_load: bool) -> list[int]:
        """Return the addresses of two buffers, each of which holds at least one block."""
        size_bytes = max(staged.BUFFER_BYTES, int(plan.sizes.sum()))
        buffers = self._bounce_buffers.get(is_load)
        if buffers is None or buffers.shape[1] < size_bytes:
            # The old ones are never freed. That is rare, since a model has few sizes of block.
            buffers = np.frombuffer(self.allocate_host(2 * size_bytes), np.uint8).reshape(2, -1)
            self._bounce_buffers[is_load] = buffers
        return [buffer.ctypes.data for buffer in buffers]

    def _move_rows(self, tables: KernelTables, span: range, shift: int, is_load: bool) -> None:
        if self._launch is not None:
            self._launch(tables.rows, tables.blocks, span, shift, is_load)
            return
        stream = self._runtime.current_stream(self._device).npu_stream
        blocks, rows = np.divmod(np.arange(span.start, span.stop), len(tables.rows))
        block_ids, positions = tables.blocks_on_host[blocks].T
        addresses, strides, offsets, sizes = tables.region.rows[rows].T
        in_cache, in_staging = addresses + block_ids * strides, positions + offsets + shift
        ends = (in_cache, in_staging) if is_load else (in_staging, in_cache)
        for target, source, size_bytes in np.stack([*ends, sizes], axis=1).tolist():
            self._driver.within_device(target, source, size_bytes, stream)

    def _transfer(
        self, host: int, device: int, size_bytes: int, is_load: bool, stream: Any
    ) -> None:
        copy = self._driver.to_device if is_load else self._driver.to_host
        copy(host, device, size_bytes, stream.npu_stream)

    def _register_host(self, address: int, size_bytes: int) -> None:
        self._driver.register_host(address, size_bytes)

    def _unregister_host(self, address: int) -> None:
        self._driver.unregister_host(address)


def _pack(plan: CopyPlan) -> CopyPlan:
    """Return the plan to a bounce buffer, which has a block's pieces end to end.

    Pieces that follow one another on the device become one.
    """
    follows = (np.diff(plan.addresses) == plan.sizes[:-1]) & (np.diff(plan.block_strides) == 0)
    firsts = np.flatnonzero(np.append(True, ~follows))
    sizes = np.add.reduceat(plan.sizes, firsts)
    return CopyPlan(
        group=plan.group,
        sources=(CopySource(0, (), int(sizes.sum())),),
        starts=plan.starts[firsts],
        addresses=plan.addresses[firsts],
        block_strides=plan.block_strides[firsts],
        source_ids=np.zeros_like(firsts),
        offsets=sizes.cumsum() - sizes,
        sizes=sizes,
    )
