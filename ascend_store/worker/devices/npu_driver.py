"""Wraps the few CANN calls that torch-npu does not offer. ctypes releases the GIL during them."""

import ctypes
import mmap
import platform
import re
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from ascend_store.worker.devices.streamed import DriverError

ACL_HOST_REG_PINNED = 0x10000000
ACL_MEMCPY_HOST_TO_DEVICE, ACL_MEMCPY_DEVICE_TO_HOST, ACL_MEMCPY_DEVICE_TO_DEVICE = 1, 2, 3
ACL_MODEL_RI_CAPTURE_MODE_RELAXED = 2
SIGNATURES: dict[str, list[Any]] = {
    "aclmdlRICaptureThreadExchangeMode": [c_void_p],
    "aclrtHostRegisterV2": [c_void_p, c_uint64, c_uint32],
    "aclrtHostUnregister": [c_void_p],
    "aclrtMallocHost": [c_void_p, c_size_t],
    "aclrtMemcpyAsync": [c_void_p, c_size_t, c_void_p, c_size_t, c_int, c_void_p],
}


class NpuDriver:
    """Calls CANN's runtime. Each thread must set its device first. Failures raise `DriverError`."""

    def __init__(self, library: Any = None, linux: str | None = None) -> None:
        """Load the library. A function that this CANN lacks raises only when it is called.

        `linux` is the release of the Linux kernel, which defaults to the running one.
        """
        library = library or ctypes.CDLL("libascendcl.so")
        self._linux = linux or platform.release()
        self._functions = {
            name: getattr(library, name) for name in SIGNATURES if hasattr(library, name)
        }
        for name, function in self._functions.items():
            function.argtypes = SIGNATURES[name]

    def relax_capture_mode(self) -> None:
        """Let this thread wait, copy and allocate while another thread captures a graph.

        A failure is ignored, because a chip or a CANN release that does not support this call
        cannot capture graphs either.
        """
        if exchange := self._functions.get("aclmdlRICaptureThreadExchangeMode"):
            exchange(byref(c_int(ACL_MODEL_RI_CAPTURE_MODE_RELAXED)))

    def allocate_host(self, size_bytes: int) -> int:
        """Allocate page-locked host memory, and return its address rounded up to an OS page. CANN
        itself aligns the memory to only 64 bytes.
        """
        start = c_void_p()
        self._call("aclrtMallocHost", byref(start), size_bytes + mmap.PAGESIZE)
        assert start.value is not None
        return start.value + -start.value % mmap.PAGESIZE

    def register_host(self, address: int, size_bytes: int) -> None:
        """Page-lock a range of host memory, so that the NPU can copy to it directly."""
        if tuple(map(int, re.findall(r"\d+", self._linux)[:2])) <= (5, 10):
            # CANN's reference warns of faults on such kernels, and does not promise an error code.
            raise DriverError(f"host registration needs a Linux newer than 5.10, not {self._linux}")
        self._call("aclrtHostRegisterV2", address, size_bytes, ACL_HOST_REG_PINNED)

    def unregister_host(self, address: int) -> None:
        self._call("aclrtHostUnregister", address)

    def to_device(self, host: int, device: int, size_bytes: int, stream: int) -> None:
        """Queue a copy from the host to the device on `stream`."""
        self._copy(device, host, size_bytes, ACL_MEMCPY_HOST_TO_DEVICE, stream)

    def to_host(self, host: int, device: int, size_bytes: int, stream: int) -> None:
        """Queue a copy from the device to the host on `stream`."""
        self._copy(host, device, size_bytes, ACL_MEMCPY_DEVICE_TO_HOST, stream)

    def within_device(self, target: int, source: int, size_bytes: int, stream: int) -> None:
        """Queue a copy between two device addresses on `stream`."""
        self._copy(target, source, size_bytes, ACL_MEMCPY_DEVICE_TO_DEVICE, stream)

    def _copy(self, target: int, source: int, size_bytes: int, kind: int, stream: int) -> None:
        self._call("aclrtMemcpyAsync", target, size_bytes, source, size_bytes, kind, stream)

    def _call(self, name: str, *arguments: object) -> None:
        if name not in self._functions:
            raise DriverError(f"this CANN has no {name}")
        if code := self._functions[name](*arguments):
            raise DriverError(f"{name} returned error {code}")
