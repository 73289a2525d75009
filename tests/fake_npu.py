"""torch-npu and CANN's library over CPU memory, on streams that run late.

The calls go through ctypes both ways. tests/ut/worker/test_npu_packages.py holds them to the real
headers.
"""

import ctypes
from ctypes import c_int, c_size_t
from types import SimpleNamespace

import numpy as np
import torch

from ascend_store.core.pinning import PIN_BYTES
from ascend_store.worker.devices import npu
from tests.late_runtime import LateRuntime

NOT_SUPPORTED, INVALID = 207000, 107000
MAX_BATCH = 4096


class FakeNpu(LateRuntime):
    def __init__(self, *memory, lacks=(), seed=0, linux="5.15.0-91-generic"):
        """`memory` has the tensors that count as the device's."""
        super().__init__(seed)
        self.memory, self.sizes, self.errors = list(memory), [], []
        self.refuses, self.linux, self.buffers = set(), linux, []
        self.num_unpinned = 0
        """Pieces that CANN would have copied one by one, before it returned."""
        self.library = type("Library", (), {})()
        for name in npu.SIGNATURES.keys() - set(lacks):
            prototype = ctypes.CFUNCTYPE(c_int, *npu.SIGNATURES[name])
            setattr(self.library, name, prototype(self._guarded(name)))

    def open(self, monkeypatch):
        monkeypatch.setattr(npu, "_libraries", lambda: (self, self.library))
        monkeypatch.setattr(npu, "platform", SimpleNamespace(release=lambda: self.linux))
        monkeypatch.setattr(npu, "_pinned_buffer", self._pinned_buffer)
        return npu.NpuDevice(torch.device("cpu"))

    def _pinned_buffer(self, size_bytes):
        self.buffers.append(torch.zeros(size_bytes, dtype=torch.uint8))
        return self.buffers[-1]

    def Stream(self, device=None, priority=0):
        raise AssertionError("its handle and its waits would drain the engine's task queue")

    def SyncLaunchStream(self, device=None, priority=0):
        stream = super().Stream(device, priority)
        stream.npu_stream = len(self.side_streams)
        return stream

    def _guarded(self, name):
        def call(*arguments):
            try:
                return NOT_SUPPORTED if name in self.refuses else getattr(self, name)(*arguments)
            except Exception as error:  # ctypes would print it, and return anything
                self.errors.append(error)
                return INVALID

        return call

    def aclrtHostRegisterV2(self, ptr, size, flag):
        assert flag == npu.ACL_HOST_REG_PINNED and ptr % 4096 == 0
        return 0 if self.pin(ptr, size) else NOT_SUPPORTED

    def aclrtHostUnregister(self, ptr):
        self.unpin(ptr)
        return 0

    def aclrtMallocHost(self, hostPtr, size):
        self.check_device()
        c_size_t.from_address(hostPtr).value = self._pinned_buffer(size).data_ptr()
        return 0

    def aclrtMemcpyAsync(self, dst, destMax, src, count, kind, stream):
        assert count <= destMax
        is_load = {npu.ACL_MEMCPY_HOST_TO_DEVICE: True, npu.ACL_MEMCPY_DEVICE_TO_HOST: False}[kind]
        return self._copy(np.array([[dst], [src], [count]]), is_load, stream)

    def aclrtMemcpyBatchAsync(
        self,
        dsts,
        destMaxs,
        srcs,
        sizes,
        numBatches,
        attrs,
        attrsIndexes,
        numAttrs,
        failIndex,
        stream,
    ):
        lists = [
            np.ctypeslib.as_array((ctypes.c_int64 * numBatches).from_address(each))
            for each in (dsts, srcs, sizes, destMaxs)
        ]
        assert 0 < numBatches <= MAX_BATCH and (lists[2] <= lists.pop()).all()
        assert numAttrs == 1 and c_size_t.from_address(attrsIndexes).value == 0
        c_size_t.from_address(failIndex).value = -1
        where = npu.BatchAttributes.from_address(attrs)
        assert where.dstLoc.type != where.srcLoc.type
        return self._copy(lists, where.dstLoc.type == npu.ACL_MEM_LOCATION_TYPE_DEVICE, stream)

    def _copy(self, lists, is_load, stream):
        """The lists are read again when the copy runs."""
        targets, sources, sizes = lists
        on_device, on_host = (targets, sources) if is_load else (sources, targets)
        memory = _spans(self.memory)
        assert _within(memory, on_device, sizes).all() and not _within(memory, on_host, sizes).any()
        pinned = [*self.pinned.copy().items(), *_spans(self.buffers)]
        self.num_unpinned += int(np.sum(~_within(pinned, on_host, sizes)))
        self.check_transfer(*max(zip(on_host, sizes, strict=True), key=_reach))
        self.sizes += sizes.tolist()
        pieces = np.array(lists)

        def work():
            assert np.array_equal(lists, pieces), "the lists were freed too soon"
            for piece in pieces.T.tolist():
                ctypes.memmove(*piece)

        self.queue(work, self.side_streams[stream - 1])
        return 0


def _spans(tensors):
    return [(each.data_ptr(), each.nbytes) for each in tensors]


def _within(spans, addresses, sizes):
    return np.any([(addresses >= a) & (addresses + sizes <= a + n) for a, n in spans], 0)


def _reach(transfer):
    return transfer[0] % PIN_BYTES + transfer[1]
