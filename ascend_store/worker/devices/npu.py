"""Copies a KV cache that is on an Ascend NPU.

This needs a kernel of its own, because neither CANN nor torch can gather blocks well. CANN's
batched copy is a loop of single copies. torch's indexing takes one launch for each layer's K and V.
On a strided view it may also rewrite the whole view, and so overwrite what the engine writes there
meanwhile.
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
"""The most bytes that one program of the NPU kernel moves: one head's K or V for 128 tokens. A
staging buffer holds 512 such rows.
"""
_SMALL_PIECE_BYTES = 16 << 10
_MIN_TRANSFER_BYTES = 4 << 20
"""A block up to this size is copied through a bounce buffer if it straddles two separately
registered pieces of host memory, since its transfer would otherwise have to be cut in two.
"""
_MAX_THREADS = 4


class _BounceBatch(NamedTuple):
    """As many blocks as fit at once in a bounce buffer, which is registered host memory through
    which the CPU copies blocks that cannot cross the bus directly.
    """

    tables: KernelTables
    host_addresses: Addresses


def _launch_kernel(*args: Any) -> None:
    from ascend_store.worker.devices import npu_kernel  # this fails without triton-ascend

    npu_kernel.launch(*args)


class NpuDevice(StagedDevice):
    """The `Device` for Ascend NPUs.

    If possible, a block crosses the bus directly from or to the pool's memory. Otherwise the CPU
    copies it through a *bounce buffer*, which is registered host memory that this object owns.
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
        # This is the escape hatch for a kernel that hangs or crashes instead of raising. It is not
        # an engine setting, because all engines and stores in a process share this device.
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
        """Allocate page-locked host memory with `aclrtMallocHost`, because on Ascend A2 and A3 that
        is the only host memory that CANN's transfer library can register. The memory is never
        freed.
        """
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
        """Return whether all of these addresses lie in the memory from one call of
        `allocate_host`.
        """
        lowest, highest = int(addresses.min()), int(addresses.max())
        return any(lowest in each and highest in each for each in self._host_allocations)

    def _check_copies(self) -> None:
        """Test the gather/scatter kernel with small trial copies. If they fail, log a warning and
        switch to the much slower path that calls CANN for each byte range. Raise if that path fails
        too.
        """
        try:
            super()._check_copies()
        except Exception as error:  # a missing triton-ascend, its compiler, or wrong bytes
            self._launch = None
            super()._check_copies()
            logger.warning(
                "the Triton kernel failed on %s, so copies make a call to CANN for each piece, "
                "which is much slower: %r",
                self._device,
                error,
            )

    def _new_stream(self, is_load: bool) -> Any:
        # On an ordinary stream, getting the handle or waiting drains the engine's task queue,
        # partly with the GIL held. torch-npu has four sync-launch streams per device; we use all.
        return self._runtime.SyncLaunchStream(self._device)

    def _queue(
        self, plan: CopyPlan, block_ids: Addresses, host_addresses: Addresses, is_load: bool
    ) -> None:
        bounces = self._needs_bounce(plan, host_addresses, is_load)
        direct, bounced = np.flatnonzero(~bounces), np.flatnonzero(bounces)
        regions = self._regions_of(plan, is_load) if len(direct) else []
        parts = [(region, block_ids[direct], None) for region in regions]
        batches: list[Addresses] = []
        if len(bounced):
            packed = self._packed_region(plan, is_load)
            blocks_per_batch = max(1, staged.BUFFER_BYTES // packed.region.size_bytes)
            batches = np.split(bounced, range(blocks_per_batch, len(bounced), blocks_per_batch))
            parts += [(packed, block_ids[batch], None) for batch in batches]

        all_tables, copy_streams = self._upload_tables(parts, is_load), self._copy_streams(is_load)
        is_one_allocation = self._is_one_allocation(host_addresses)
        for tables in all_tables[: len(regions)]:
            hosts = tables.region.on_host(host_addresses[direct])
            self._stage(tables, hosts, is_load, copy_streams, is_one_allocation)
        if batches:
            pairs = zip(all_tables[len(regions) :], batches, strict=True)
            self._bounce(
                plan,
                [_BounceBatch(each, host_addresses[indices]) for each, indices in pairs],
                is_load,
                copy_streams,
            )

    def _needs_bounce(self, plan: CopyPlan, host_addresses: Addresses, is_load: bool) -> np.ndarray:
        """Return, for each block, whether the CPU must copy it through a bounce buffer, because it
        cannot cross the bus efficiently from or to the pool's own memory.
        """
        if is_load and self._needs_reordering(plan):
            return np.ones(len(host_addresses), bool)
        bounces = np.zeros(len(host_addresses), bool)
        if self._is_one_allocation(host_addresses):
            return bounces
        for hosts, source in zip(host_addresses.T, plan.sources, strict=True):
            # In memory that is not registered, CANN's copy is slow and blocks its caller.
            bounces |= ~self._are_registered(hosts, source.block_bytes)
            if source.block_bytes <= _MIN_TRANSFER_BYTES:
                # In a bounce buffer, several such blocks share one transfer and need no cut.
                bounces |= hosts % REGISTER_BYTES + source.block_bytes > REGISTER_BYTES
        return bounces

    def _needs_reordering(self, plan: CopyPlan) -> bool:
        """Return whether a load should have the CPU first gather this rank's bytes into a
        contiguous host buffer (a bounce buffer), instead of sending the page's bytes to the NPU as
        they lie.

        Gathering can be faster for a page that was saved at another TP size. Such a page may
        consist mostly of other ranks' heads, which should not cross the bus. Its byte ranges may
        also be as small as one head of one token, and the NPU kernel has a fixed cost for each
        range.
        """
        are_small = plan.sizes.mean() < _SMALL_PIECE_BYTES
        if are_small and 2 * len(self._packed_plan(plan).sizes) <= len(plan.sizes):
            return True
        return any(region.is_sparse for region, _ in self._regions_of(plan, is_load=True))

    def _packed_plan(self, plan: CopyPlan) -> CopyPlan:
        """Return a variant of `plan` in which a block's bytes lie end to end on the host, as they
        do in a *bounce buffer* (registered host memory through which the CPU relays blocks). The
        result is cached.
        """
        if (packed := self._packed_plans.get(plan)) is None:
            packed = self._packed_plans[plan] = _pack(plan)
        return packed

    def _packed_region(self, plan: CopyPlan, is_load: bool) -> UploadedCopy:
        (region,) = self._regions_of(self._packed_plan(plan), is_load)
        return region

    def _bounce(
        self,
        plan: CopyPlan,
        batches: Sequence[_BounceBatch],
        is_load: bool,
        copy_streams: Iterator[CopyStream],
    ) -> None:
        """Copy batches of blocks through two bounce buffers, each with its own stream.

        The CPU fills or empties one buffer while the other is on the bus. For a load:

            CPU         fill 0    fill 1    fill 2    fill 3
            stream A              send 0              send 2
            stream B                        send 1              send 3
        """
        block_bytes, offsets = int(plan.sizes.sum()), plan.sizes.cumsum() - plan.sizes
        buffers = [
            (next(copy_streams), address) for address in self._bounce_buffers_for(plan, is_load)
        ]
        # A save uses one thread: no request waits for it, and the engine needs the cores.
        num_threads = min(_MAX_THREADS, len(os.sched_getaffinity(0))) if is_load else 1

        def buffer_addresses(number: int) -> Addresses:
            return (
                buffers[number % 2][1]
                + np.arange(len(batches[number].host_addresses)) * block_bytes
            )

        def copy_on_cpu(number: int) -> None:
            in_buffer = Places.at(offsets, buffer_addresses(number))
            in_pool = plan.on_host(batches[number].host_addresses)
            target, source = (in_buffer, in_pool) if is_load else (in_pool, in_buffer)
            hostcopy.copy(target, source, plan.sizes, num_threads)

        for number, batch in enumerate(batches):
            copy_stream, _ = buffers[number % 2]
            if number >= 2:  # The batch before the previous one may still use this buffer.
                copy_stream.stream.synchronize()
                if not is_load:
                    copy_on_cpu(number - 2)
            if is_load:
                copy_on_cpu(number)
            self._stage(
                batch.tables,
                buffer_addresses(number),
                is_load,
                itertools.repeat(copy_stream),
                is_one_allocation=True,
            )
        if not is_load:
            for number in range(len(batches))[-2:]:
                buffers[number % 2][0].stream.synchronize()
                copy_on_cpu(number)

    def _bounce_buffers_for(self, plan: CopyPlan, is_load: bool) -> list[int]:
        """Return the addresses of the two bounce buffers for loads or for saves. They are allocated
        or enlarged if necessary, so that each holds at least one block of `plan`.
        """
        size_bytes = max(staged.BUFFER_BYTES, int(plan.sizes.sum()))
        buffers = self._bounce_buffers.get(is_load)
        if buffers is None or buffers.shape[1] < size_bytes:
            # The old buffers are never freed. Growth is rare, since a model has few block sizes.
            buffers = np.frombuffer(self.allocate_host(2 * size_bytes), np.uint8).reshape(2, -1)
            self._bounce_buffers[is_load] = buffers
        return [buffer.ctypes.data for buffer in buffers]

    def _move_rows(self, tables: KernelTables, span: range, shift: int, is_load: bool) -> None:
        if self._launch is not None:
            self._launch(tables.rows, tables.blocks, span, shift, is_load)
            return
        # The slow path does the kernel's arithmetic here, and queues one copy for each row.
        stream = self._runtime.current_stream(self._device).npu_stream
        blocks, rows = np.divmod(np.arange(span.start, span.stop), len(tables.rows))
        block_ids, positions = tables.blocks_on_host[blocks].T
        addresses, strides, offsets, sizes = tables.region.rows[rows].T
        in_cache, in_staging = addresses + block_ids * strides, positions + offsets + shift
        targets_and_sources = (in_cache, in_staging) if is_load else (in_staging, in_cache)
        for target, source, size_bytes in np.stack([*targets_and_sources, sizes], axis=1).tolist():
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
    """Return a variant of `plan` in which a block's byte ranges lie end to end on the host, with no
    gaps. That is their layout in a *bounce buffer*, the registered host memory through which the
    CPU relays blocks.

    Ranges that are adjacent on the device are merged.
    """
    continues_previous = (np.diff(plan.addresses) == plan.sizes[:-1]) & (
        np.diff(plan.block_strides) == 0
    )
    firsts = np.flatnonzero(np.append(True, ~continues_previous))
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
