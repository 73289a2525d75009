"""The real `NpuDevice` without an NPU: late streams over CPU memory, and a fake of CANN's library.

The calls go through ctypes both ways.
tests/ut/worker/devices/test_npu_packages.py holds them to the real
headers.
"""

import ctypes
from ctypes import c_int, c_size_t
from functools import partial
from types import SimpleNamespace

import torch

from ascend_store.worker.devices import npu_driver
from ascend_store.worker.devices.npu import NpuDevice
from tests.support.devices.late_runtime import LateRuntime

NOT_SUPPORTED, INVALID = 207000, 107000


class FakeNpu(LateRuntime):
    def __init__(self, *memory, lacks=(), seed=0, linux="5.15.0-91-generic"):
        """Create a fake NPU. The tensors in `memory` count as device memory."""
        super().__init__(seed)
        self.memory, self.errors, self.refuses = list(memory), [], set()
        self.transfers, self.launches = [], []
        """The size of each copy over the bus, and the number of rows of each kernel."""
        self.buffers = []
        """The buffers that `aclrtMallocHost` has allocated."""
        self.interprets = False
        """Whether the real kernel runs, in Triton's interpreter, at milliseconds for each row.
        Otherwise a loop over its tables stands in for it.
        """
        self._is_open = False
        functions = {
            name: ctypes.CFUNCTYPE(c_int, *types)(partial(self._call, name))
            for name, types in npu_driver.SIGNATURES.items()
            if name not in lacks
        }
        self._driver = npu_driver.NpuDriver(SimpleNamespace(**functions), linux)

    def open(self):
        device = NpuDevice(torch.device("cpu"), self, self._driver, self._launch)
        self._staging, self._is_open = device._staging, True
        self.transfers.clear()
        self.launches.clear()
        return device

    def Stream(self, device=None, priority=0):
        raise AssertionError("its handle and its waits would drain the engine's task queue")

    def SyncLaunchStream(self, device=None, priority=0):
        stream = super().Stream(device, priority)
        stream.npu_stream = len(self.side_streams)
        assert stream.npu_stream <= 4, "torch-npu would hand out the first one again"
        return stream

    def _launch(self, rows, blocks, span, shift, is_load):
        self._check_thread()
        self.launches.append(len(span))
        move = _interpret_kernel if self.interprets else self._move_rows
        self.queue(partial(move, rows, blocks, span, shift, is_load))

    def _move_rows(self, rows, blocks, span, shift, is_load):
        rows, blocks = rows.tolist(), blocks.tolist()
        for block, row in (divmod(at, len(rows)) for at in span):
            (block_id, position), (address, stride, offset, size) = blocks[block], rows[row]
            in_cache, in_staging = address + block_id * stride, position + offset + shift
            if self._is_open:  # the trial copy has a cache of its own
                assert _is_in(self.memory, in_cache, size)
                assert _is_in([self._staging], in_staging, size)
            ctypes.memmove(*((in_cache, in_staging) if is_load else (in_staging, in_cache)), size)

    def _check_thread(self):
        self.check_device()
        assert self._thread.capture_mode == npu_driver.ACL_MODEL_RI_CAPTURE_MODE_RELAXED

    def _call(self, name, *arguments):
        try:
            return NOT_SUPPORTED if name in self.refuses else getattr(self, name)(*arguments) or 0
        except Exception as error:  # ctypes would print it, and return anything
            self.errors.append(error)
            return INVALID

    def aclmdlRICaptureThreadExchangeMode(self, mode):
        self._thread.capture_mode = c_int.from_address(mode).value

    def aclrtHostRegisterV2(self, ptr, size, flag):
        self._check_thread()
        assert flag == npu_driver.ACL_HOST_REG_PINNED and ptr % 4096 == 0
        return 0 if self.register_host(ptr, size) else NOT_SUPPORTED

    def aclrtHostUnregister(self, ptr):
        self.unregister_host(ptr)

    def aclrtMallocHost(self, hostPtr, size):
        self._check_thread()
        self.buffers.append(torch.empty(size, dtype=torch.uint8))
        c_size_t.from_address(hostPtr).value = self.buffers[-1].data_ptr()

    def aclrtMemcpyAsync(self, dst, destMax, src, count, kind, stream):
        self._check_thread()
        assert count <= destMax
        if kind != npu_driver.ACL_MEMCPY_DEVICE_TO_DEVICE:
            host, device = {
                npu_driver.ACL_MEMCPY_HOST_TO_DEVICE: (src, dst),
                npu_driver.ACL_MEMCPY_DEVICE_TO_HOST: (dst, src),
            }[kind]
            assert not self._is_open or _is_in([self._staging], device, count)
            if not _is_in(self.buffers, host, count):
                self.check_transfer(host, count)
                pieces = self.pinned.copy().items()
                assert any(a <= host and host + count <= a + n for a, n in pieces), "not pinned"
            self.transfers.append(count)
        self.queue(partial(ctypes.memmove, dst, src, count), self.side_streams[stream - 1])


def _interpret_kernel(*arguments):
    from triton.runtime.interpreter import InterpretedFunction

    from ascend_store.worker.devices import npu_kernel

    npu_kernel.launch(*arguments, kernel=InterpretedFunction(npu_kernel.move_npu_rows.fn))


def _is_in(tensors, address, size_bytes):
    return any(0 <= address - each.data_ptr() <= each.nbytes - size_bytes for each in tensors)
