"""A stand-in for `memcache_hybrid`, whose data path needs an Ascend driver.

test_memcache.py checks its names, signatures and constants against the real library. It checks its
results too, as far as a client that moves no data can.
"""

import ctypes
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from ascend_store_memcache import MemcacheDriver
from ascend_store_memcache.client import MemcacheBackend
from ascend_store_memcache.library import open_store

G2H, H2G = 2, 3
MAX_KEYS = 512
ERROR, INVALID, NO_OBJECT, NO_KEY = -1, -3000, -3007, -3102


class KeyInfo:
    def __init__(self, size: int) -> None:
        self._size = size

    def size(self) -> int:
        return self._size


class DistributedObjectStore:
    capacity_bytes = 64 << 20
    max_registered_bytes = 1 << 40

    def __init__(self) -> None:
        self.file = ""
        self.values: OrderedDict[str, bytes] = OrderedDict()
        self._used_bytes = 0
        self._registered: list[range] = []
        self._lock = threading.Lock()

    def init(self, device_id: int, init_bm: bool = True) -> int:
        self.device_id, self.init_bm = device_id, init_bm
        self.file = Path(os.environ["MMC_LOCAL_CONFIG_PATH"]).read_text()
        return 0

    def close(self) -> int:
        return 0

    def register_buffer(self, buffer_ptr: int, size: int) -> int:
        if size > self.max_registered_bytes:
            return INVALID
        self._registered.append(range(buffer_ptr, buffer_ptr + size))
        return 0

    def batch_is_exist(self, keys: Sequence[str]) -> list[int]:
        with self._lock:
            return [int(self._use(key) is not None) for key in keys]

    def remove_batch(self, arg0: Sequence[str]) -> list[int]:
        with self._lock:
            return [self._remove(key) for key in arg0]

    def batch_get_key_info(self, keys: Sequence[str], flag: int = 1) -> list[KeyInfo]:
        return [KeyInfo(len(self.values.get(key, b""))) for key in keys]

    def batch_put_from_layers(
        self,
        keys: Sequence[str],
        buffer_ptrs: Sequence[Sequence[int]],
        sizes: Sequence[Sequence[int]],
        direct: int = 3,
    ) -> list[int]:
        return self._each(self._put, keys, buffer_ptrs, sizes) if direct == H2G else [INVALID]

    def batch_get_into_layers(
        self,
        keys: Sequence[str],
        buffer_ptrs: Sequence[Sequence[int]],
        sizes: Sequence[Sequence[int]],
        direct: int = 2,
    ) -> list[int]:
        return self._each(self._get, keys, buffer_ptrs, sizes) if direct == G2H else [INVALID]

    def _each(self, call, keys, buffer_ptrs, sizes) -> list[int]:
        if len(keys) > MAX_KEYS:
            return [INVALID]
        codes = []
        for key, addresses, lengths in zip(keys, buffer_ptrs, sizes, strict=True):
            layers = list(zip(addresses, lengths, strict=True))
            for address, size in layers:
                is_inside = any(address in r and address + size - 1 in r for r in self._registered)
                assert is_inside or "protocol = host_tcp" in self.file
            with self._lock:
                codes.append(call(key, layers, sum(lengths)))
        return codes

    def _put(self, key: str, layers: list[tuple[int, int]], size: int) -> int:
        if size > self.capacity_bytes:
            return ERROR
        if key not in self.values:
            while self._used_bytes + size > self.capacity_bytes:
                self._remove(next(iter(self.values)))
            self.values[key] = b"".join(ctypes.string_at(*layer) for layer in layers)
            self._used_bytes += size
        return 0

    def _get(self, key: str, layers: list[tuple[int, int]], size: int) -> int:
        if (value := self._use(key)) is None:
            return NO_OBJECT
        if len(value) != size:
            return ERROR
        for address, length in layers:
            ctypes.memmove(address, value, length)
            value = value[length:]
        return 0

    def _use(self, key: str) -> bytes | None:
        if key in self.values:
            self.values.move_to_end(key)
        return self.values.get(key)

    def _remove(self, key: str) -> int:
        if key not in self.values:
            return NO_KEY
        self._used_bytes -= len(self.values.pop(key))
        return 0


class _Unregistered(MemcacheBackend):
    def register(self, address: int, size_bytes: int) -> None:
        pass


class MetadataDriver(MemcacheDriver):
    """The real library with no driver: calls reach the MetaService, and nothing is stored."""

    def connect(self, timeout_s: float) -> MemcacheBackend:
        values = self.config.for_client(math.ceil(timeout_s))
        return _Unregistered(open_store(self.config, values, timeout_s, moves_data=False))
