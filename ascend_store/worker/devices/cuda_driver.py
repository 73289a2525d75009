"""Wraps the few CUDA driver calls that torch does not offer.

This avoids torch's `cudart`, because a failed runtime call leaves an error behind, which torch then
raises from a later, unrelated call. Driver calls leave no such error, and ctypes releases the GIL
during them.
"""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from ascend_store.worker.devices.streamed import DriverError

SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuStreamCreateWithPriority": [POINTER(c_void_p), c_uint, c_int],
    "cuMemHostRegister_v2": [c_void_p, c_size_t, c_uint],
    "cuMemHostUnregister": [c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
}
CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91
CU_MEMHOSTREGISTER_PORTABLE = 1
CU_MEMHOSTREGISTER_DEVICEMAP = 2
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_NON_BLOCKING = 1


class CudaDriver:
    """Calls the driver for one GPU, in the context that torch uses.

    Each thread must call `enter` first. A failed call raises `DriverError`.
    """

    def __init__(self, index: int, library: Any = None) -> None:
        library = library or ctypes.CDLL("libcuda.so.1")
        self._functions = {name: getattr(library, name) for name in SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = SIGNATURES[name]
        device, value, self._context = c_int(), c_int(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), index)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        attribute = CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        self._call("cuDeviceGetAttribute", byref(value), attribute, device)
        self.kernels_reach_registered_memory = bool(value.value)
        """Whether a CUDA kernel can read registered (page-locked) host memory through the same
        addresses that the CPU uses.
        """

    def enter(self) -> None:
        """Make the GPU's context current on this thread. Also relax the thread's stream capture
        mode, so that its driver calls do not break another thread's CUDA graph capture.
        """
        self._call("cuCtxSetCurrent", self._context)
        # Otherwise a registration, wait or allocation here breaks another thread's graph capture.
        mode = c_int(CU_STREAM_CAPTURE_MODE_RELAXED)
        self._call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def new_stream(self, is_urgent: bool) -> int:
        """Create a non-blocking stream and return its handle. An urgent one has high priority."""
        stream, priority = c_void_p(), -1 if is_urgent else 0
        self._call("cuStreamCreateWithPriority", byref(stream), CU_STREAM_NON_BLOCKING, priority)
        assert stream.value is not None
        return stream.value

    def register_host(self, address: int, size_bytes: int) -> None:
        """Page-lock a range of host memory, and map it for kernels."""
        flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
        self._call("cuMemHostRegister_v2", address, size_bytes, flags)

    def unregister_host(self, address: int) -> None:
        self._call("cuMemHostUnregister", address)

    def to_device(self, host: int, device: int, size_bytes: int, stream: int) -> None:
        """Queue a copy from the host to the device on `stream`."""
        self._call("cuMemcpyHtoDAsync_v2", device, host, size_bytes, stream)

    def to_host(self, host: int, device: int, size_bytes: int, stream: int) -> None:
        """Queue a copy from the device to the host on `stream`."""
        self._call("cuMemcpyDtoHAsync_v2", host, device, size_bytes, stream)

    def _call(self, name: str, *args: object) -> None:
        if code := self._functions[name](*args):
            text = c_char_p()
            self._functions["cuGetErrorName"](code, byref(text))
            raise DriverError(f"{name} returned {text.value.decode() if text.value else code}")
