"""The real `CudaDevice` without a GPU: late streams, a fake libcuda, and Triton's interpreter."""

import ctypes
import traceback
from functools import partial
from types import SimpleNamespace

import torch
from triton.runtime.interpreter import InterpretedFunction

from ascend_store.worker.devices import cuda_driver, cuda_kernel
from ascend_store.worker.devices.cuda import CudaDevice
from tests.support.devices.late_runtime import LateRuntime

CONTEXT = 0x7F00_0000_0001  # too large for an int, as a real handle is
INTERPRETED = InterpretedFunction(cuda_kernel.move_rows.fn)


class LateCuda(LateRuntime):
    """A fake GPU with the interface of `gpu_rig.Gpu`, so that both run the same tests."""

    torch_device = torch.device("cpu")

    def __init__(self, seed=0):
        super().__init__(seed)
        self.transfers = []
        """The size in bytes of each transfer so far."""
        self.num_transfers_left = float("inf")
        # Through C, so that the driver's argument types are at work too.
        functions = {
            name: ctypes.CFUNCTYPE(ctypes.c_int, *types)(partial(self._call, name))
            for name, types in cuda_driver.SIGNATURES.items()
        }
        driver = cuda_driver.CudaDriver(0, SimpleNamespace(**functions))
        self.device = CudaDevice(self.torch_device, self, driver, self._launch)
        self.transfers.clear()

    @property
    def is_computing(self):
        return self.engine_stream.num_done < self.engine_stream.num_queued

    def ExternalStream(self, handle, device):
        return self.side_streams[handle - CONTEXT]

    def _launch(self, *args):
        self._check_thread()
        self.queue(partial(cuda_kernel.launch, *args, kernel=INTERPRETED))

    def _check_thread(self):
        assert self._thread.context == CONTEXT
        assert self._thread.capture_mode == cuda_driver.CU_STREAM_CAPTURE_MODE_RELAXED

    def _call(self, name, *args):
        try:
            return getattr(self, name)(*args) or 0
        except Exception:  # it cannot pass through C
            traceback.print_exc()
            return 1

    def _transfer(self, target, source, size_bytes, stream, host):
        self._check_thread()
        self.check_transfer(host, size_bytes)
        if len(self.transfers) >= self.num_transfers_left:
            return 1
        self.transfers.append(size_bytes)
        work = partial(ctypes.memmove, target, source, size_bytes)
        return self.queue(work, self.ExternalStream(stream, None))

    def cuInit(self, flags):
        assert flags == 0

    def cuGetErrorName(self, code, text):
        text[0] = {1: b"CUDA_ERROR_INVALID_VALUE", 2: b"CUDA_ERROR_OUT_OF_MEMORY"}[code]

    def cuDeviceGet(self, device, index):
        device[0] = index

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = 1

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT

    def cuCtxSetCurrent(self, context):
        self._thread.context = context

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self._thread.capture_mode = mode[0]

    def cuStreamCreateWithPriority(self, stream, flags, priority):
        self._check_thread()
        assert flags == cuda_driver.CU_STREAM_NON_BLOCKING
        stream[0] = CONTEXT + len(self.side_streams)
        self.Stream().cuda_stream = stream[0]

    def cuMemHostRegister_v2(self, address, size_bytes, flags):
        self._check_thread()
        return 0 if address and self.register_host(address, size_bytes) else 2

    def cuMemHostUnregister(self, address):
        self._check_thread()
        ctypes.string_at(address, 1)  # it must still be mapped
        self.unregister_host(address)

    def cuMemcpyHtoDAsync_v2(self, device, host, size_bytes, stream):
        return self._transfer(device, host, size_bytes, stream, host)

    def cuMemcpyDtoHAsync_v2(self, host, device, size_bytes, stream):
        return self._transfer(host, device, size_bytes, stream, host)
