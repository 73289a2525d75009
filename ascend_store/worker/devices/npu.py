"""A cache on an Ascend NPU: the DMA engine copies each piece, with no kernel and no device buffer.

This calls CANN itself, as vllm-ascend's own operators do. Those are not loaded on every chip, and
need that engine. torch's indexing will not do: on a strided view it may rewrite the whole view.
"""

import ctypes
import logging
import mmap
import os
import platform
import re
from collections.abc import Iterator, Sequence
from ctypes import c_int, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np
import torch

from ascend_store import hostcopy
from ascend_store.hostcopy import Addresses, Places
from ascend_store.worker.devices.streamed import DriverError, StreamedDevice, cut_at_pins
from ascend_store.worker.routes import Route

logger = logging.getLogger(__name__)

ACL_HOST_REG_PINNED = 0x10000000
ACL_MEMCPY_HOST_TO_DEVICE, ACL_MEMCPY_DEVICE_TO_HOST = 1, 2
ACL_MEM_LOCATION_TYPE_HOST, ACL_MEM_LOCATION_TYPE_DEVICE = 0, 1
SIGNATURES: dict[str, list[Any]] = {
    "aclrtHostRegisterV2": [c_void_p, c_uint64, c_uint32],
    "aclrtHostUnregister": [c_void_p],
    "aclrtMallocHost": [c_void_p, c_size_t],
    "aclrtMemcpyAsync": [c_void_p, c_size_t, c_void_p, c_size_t, c_int, c_void_p],
    "aclrtMemcpyBatchAsync": [
        *[c_void_p] * 4,
        *[c_size_t, c_void_p, c_void_p],
        *[c_size_t, c_void_p, c_void_p],
    ],
}

_MAX_BATCH = 2047
"""CANN refuses more than 4,096, and vllm-ascend keeps to this many on the Ascend 950."""
_SMALL_PIECE_BYTES = 16 << 10
_STAGING_BYTES = 16 << 20
_MAX_THREADS = 4


class Location(ctypes.Structure):
    _fields_ = (("id", c_uint32), ("type", c_int))


class BatchAttributes(ctypes.Structure):
    _fields_ = (("dstLoc", Location), ("srcLoc", Location), ("rsv", c_uint8 * 16))


def _libraries() -> tuple[Any, Any]:
    import torch_npu

    return torch_npu.npu, ctypes.CDLL("libascendcl.so")


def _pinned_buffer(size_bytes: int) -> torch.Tensor:
    """CANN allocates it, so it is pinned on any kernel."""
    return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)


class NpuDevice(StreamedDevice):
    def __init__(self, device: torch.device) -> None:
        runtime, library = _libraries()
        self._calls = {
            name: getattr(library, name) for name in SIGNATURES if hasattr(library, name)
        }
        for name, call in self._calls.items():
            call.argtypes = SIGNATURES[name]
        super().__init__(runtime, device)
        self._has_batches = "aclrtMemcpyBatchAsync" in self._calls
        self._staging: dict[bool, torch.Tensor] = {}
        self._linux = platform.release()
        self._host_allocations: list[range] = []

    @property
    def method(self) -> str:
        return "CANN's batched copy" if self._has_batches else "a call to CANN for each piece"

    def allocate_host(self, num_bytes: int) -> memoryview:
        """On A2 and A3, CANN's transfer library registers only what `aclrtMallocHost` gave."""
        self.enter()
        start = c_void_p()
        try:
            # CANN promises an alignment of only 64 bytes.
            self._call("aclrtMallocHost", ctypes.byref(start), num_bytes + mmap.PAGESIZE)
        except DriverError as error:
            raise MemoryError(str(error)) from None
        assert start.value is not None
        address = start.value + -start.value % mmap.PAGESIZE
        self._host_allocations.append(range(address, address + num_bytes))
        self._record_pinned(address, num_bytes)
        return memoryview((c_uint8 * num_bytes).from_address(address)).cast("B")

    def pin(self, address: int, size_bytes: int) -> bool:
        return self._is_allocated_by_cann(address) or super().pin(address, size_bytes)

    def unpin(self, address: int) -> None:
        if not self._is_allocated_by_cann(address):
            super().unpin(address)

    def _is_allocated_by_cann(self, address: int) -> bool:
        return any(int(address) in allocation for allocation in self._host_allocations)

    def _new_stream(self, is_load: bool) -> Any:
        # Any other stream's handle and waits drain the engine's task queue, partly with the GIL.
        return self._runtime.SyncLaunchStream(self._device)

    def _queue(
        self,
        route: Route,
        block_ids: Addresses,
        stored: Addresses,
        is_load: bool,
        streams: Sequence[Any],
    ) -> None:
        (stream,) = streams
        # In memory that is not pinned, CANN copies piece by piece and waits for each.
        is_pinned = all(
            self._is_pinned(stored[:, i], source.block_bytes)
            for i, source in enumerate(route.sources)
        )
        if is_pinned and not (is_load and _has_small_pieces(route)):
            host, device = route.on_host(stored), route.on_device(block_ids)
            held = self._start(host, device, route.sizes, is_load, stream)
            stream.synchronize()
            del held
        else:
            self._copy_staged(route, block_ids, stored, is_load, stream)

    def _copy_staged(
        self, route: Route, block_ids: Addresses, stored: Addresses, is_load: bool, stream: Any
    ) -> None:
        """The CPU fills or empties one half of a buffer, while the other half is on the bus."""
        firsts = _runs(route)
        sizes = np.add.reduceat(route.sizes, firsts)
        # Nobody waits for a save, and the engine needs the cores.
        num_threads = min(_MAX_THREADS, len(os.sched_getaffinity(0))) if is_load else 1
        held, arriving = None, None
        for blocks, rows in self._halves(route, len(block_ids), is_load):
            staged, host = Places.at(route.starts, rows), route.on_host(stored[blocks])
            if is_load:
                hostcopy.copy(staged, host, route.sizes, num_threads)
            stream.synchronize()  # the CPU takes the other half next
            bases, columns, offsets = route.on_device(block_ids[blocks])
            device = Places(bases, columns[firsts], offsets[firsts])
            held = self._start(
                Places.at(route.starts[firsts], rows), device, sizes, is_load, stream
            )
            if arriving:
                hostcopy.copy(*arriving, route.sizes, num_threads)
            arriving = None if is_load else (host, staged)
        stream.synchronize()
        del held
        if arriving:
            hostcopy.copy(*arriving, route.sizes, num_threads)

    def _halves(
        self, route: Route, num_blocks: int, is_load: bool
    ) -> Iterator[tuple[slice, Addresses]]:
        """For each turn, its blocks and their addresses in staging."""
        block_bytes = int(route.starts[-1] + route.sizes[-1])  # a save may leave gaps
        if is_load not in self._staging or len(self._staging[is_load]) < 2 * block_bytes:
            size_bytes = -(-block_bytes // _STAGING_BYTES) * _STAGING_BYTES
            self._staging[is_load] = _pinned_buffer(2 * size_bytes)
        halves = self._staging[is_load].view(2, -1)
        count = halves.shape[1] // block_bytes
        for turn, start in enumerate(range(0, num_blocks, count)):
            offsets = np.arange(min(count, num_blocks - start)) * block_bytes
            yield slice(start, start + count), halves[turn % 2].data_ptr() + offsets

    def _start(
        self, host: Places, device: Places, sizes: Addresses, is_load: bool, stream: Any
    ) -> object:
        """Keep the result until the stream has ended: CANN does not say when it reads its lists."""
        flat = host.addresses().ravel(), device.addresses().ravel(), np.tile(sizes, len(host.bases))
        on_host, on_device, sizes = cut_at_pins(*flat)
        ends = (on_device, on_host) if is_load else (on_host, on_device)
        table, handle = np.array([*ends, sizes], np.int64), stream.npu_stream
        if not self._has_batches:
            self._start_each(table, is_load, handle)
            return table
        try:
            self._start_batches(table, is_load, handle)
        except DriverError as error:  # not every chip and driver has them
            stream.synchronize()
            self._start_each(table, is_load, handle)
            self._has_batches = False
            logger.warning("copies on %s go piece by piece from now on: %s", self._device, error)
        return table

    def _start_batches(self, table: Addresses, is_load: bool, stream: int) -> None:
        host = Location(0, ACL_MEM_LOCATION_TYPE_HOST)
        device = Location(self.index or 0, ACL_MEM_LOCATION_TYPE_DEVICE)
        attributes = BatchAttributes(*((device, host) if is_load else (host, device)))
        first, failed = c_size_t(0), c_size_t(0)
        options = ctypes.byref(attributes), ctypes.byref(first), 1, ctypes.byref(failed), stream
        for start in range(0, table.shape[1], _MAX_BATCH):
            batch = table[:, start : start + _MAX_BATCH]
            targets, sources, sizes = (row.ctypes.data for row in batch)
            lists = targets, sizes, sources, sizes, batch.shape[1]
            self._call("aclrtMemcpyBatchAsync", *lists, *options)

    def _start_each(self, table: Addresses, is_load: bool, stream: int) -> None:
        kind = ACL_MEMCPY_HOST_TO_DEVICE if is_load else ACL_MEMCPY_DEVICE_TO_HOST
        for target, source, size in table.T.tolist():
            self._call("aclrtMemcpyAsync", target, size, source, size, kind, stream)

    def _pin(self, address: int, size_bytes: int) -> None:
        if tuple(map(int, re.findall(r"\d+", self._linux)[:2])) <= (5, 10):
            # CANN's reference warns of faults there, and promises no error.
            raise DriverError(f"CANN needs a Linux newer than 5.10 for that, not {self._linux}")
        self._call("aclrtHostRegisterV2", address, size_bytes, ACL_HOST_REG_PINNED)

    def _unpin(self, address: int) -> None:
        self._call("aclrtHostUnregister", address)

    def _call(self, name: str, *arguments: object) -> None:
        if name not in self._calls:
            raise DriverError(f"this CANN has no {name}")
        if code := self._calls[name](*arguments):
            raise DriverError(f"{name} gave error {code}")


def _runs(route: Route) -> Addresses:
    """The first piece of each run that is contiguous on the device and in staging."""
    follows = (np.diff(route.addresses) == route.sizes[:-1]) & (np.diff(route.block_strides) == 0)
    follows &= np.diff(route.starts) == route.sizes[:-1]
    return np.flatnonzero(np.append(True, ~follows))


def _has_small_pieces(route: Route) -> bool:
    """Another layout's page can come in pieces as small as one head of one token."""
    is_small = bool(route.sizes.mean() < _SMALL_PIECE_BYTES)
    return is_small and 2 * len(_runs(route)) <= len(route.sizes)
