"""A cache on an Ascend NPU: the DMA engine copies each piece, with no kernel and no device buffer.

This calls CANN itself, as vllm-ascend's own operators do. Those are not loaded on every chip, and
need that engine. torch's indexing will not do: on a strided view it may rewrite the whole view.
"""

import ctypes
import logging
import mmap
import os
from collections.abc import Sequence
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
        self._staging = np.empty((2, 0), np.uint8)

    @property
    def method(self) -> str:
        return "CANN's batched copy" if self._has_batches else "a call to CANN for each piece"

    def _queue(
        self,
        route: Route,
        block_ids: Addresses,
        stored: Addresses,
        is_load: bool,
        streams: Sequence[Any],
    ) -> None:
        (stream,) = streams
        if is_load and len(firsts := _runs_worth_staging(route)):
            self._load_staged(route, firsts, block_ids, stored, stream)
        else:
            host, device = route.on_host(stored), route.on_device(block_ids)
            held = self._start(host, device, route.sizes, is_load, stream)
            stream.synchronize()
            del held

    def _load_staged(
        self, route: Route, firsts: Addresses, block_ids: Addresses, stored: Addresses, stream: Any
    ) -> None:
        """The CPU puts some blocks in the device's order, while those before cross the bus."""
        block_bytes, sizes = int(route.sizes.sum()), np.add.reduceat(route.sizes, firsts)
        halves = self._staging_for(block_bytes)
        count = halves.shape[1] // block_bytes
        num_threads, held = min(_MAX_THREADS, len(os.sched_getaffinity(0))), None
        for turn, start in enumerate(range(0, len(block_ids), count)):
            ids, sources = block_ids[start : start + count], stored[start : start + count]
            rows = halves[turn % 2].ctypes.data + np.arange(len(ids)) * block_bytes
            hostcopy.copy(
                Places.at(route.starts, rows), route.on_host(sources), route.sizes, num_threads
            )
            stream.synchronize()  # the other half is filled next
            bases, columns, offsets = route.on_device(ids)
            device = Places(bases, columns[firsts], offsets[firsts])
            held = self._start(Places.at(route.starts[firsts], rows), device, sizes, True, stream)
        stream.synchronize()
        del held

    def _staging_for(self, block_bytes: int) -> Any:
        if self._staging.shape[1] < block_bytes:
            if self._staging.size:
                self.unpin(self._staging.ctypes.data)
            size = -(-block_bytes // _STAGING_BYTES) * _STAGING_BYTES
            self._staging = np.frombuffer(mmap.mmap(-1, 2 * size), np.uint8).reshape(2, size)
            self._staging.fill(0)
            self.pin(self._staging.ctypes.data, self._staging.size)
        return self._staging

    def _start(
        self, host: Places, device: Places, sizes: Addresses, is_load: bool, stream: Any
    ) -> object:
        """Keep the result until the stream has ended: CANN does not say when it reads its lists.

        Where the host's memory is not pinned, CANN copies before it returns.
        """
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
        self._call("aclrtHostRegisterV2", address, size_bytes, ACL_HOST_REG_PINNED)

    def _unpin(self, address: int) -> None:
        self._call("aclrtHostUnregister", address)

    def _call(self, name: str, *arguments: object) -> None:
        if name not in self._calls:
            raise DriverError(f"this CANN has no {name}")
        if code := self._calls[name](*arguments):
            raise DriverError(f"{name} gave error {code}")


def _runs_worth_staging(route: Route) -> Addresses:
    """The first piece of each run that is contiguous on the device, or none if DMA will do.

    Another layout's page can come in pieces as small as one head of one token.
    """
    follows = (np.diff(route.addresses) == route.sizes[:-1]) & (np.diff(route.block_strides) == 0)
    firsts = np.flatnonzero(np.append(True, ~follows))
    is_worth = route.sizes.mean() < _SMALL_PIECE_BYTES and 2 * len(firsts) <= len(route.sizes)
    return firsts if is_worth else firsts[:0]
