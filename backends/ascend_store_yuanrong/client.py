"""Yuanrong's `KVClient`, whose every call holds the GIL: so calls are short, and copy nothing."""

import ctypes
import inspect
import logging
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from yr.datasystem import KVClient, WriteMode
from yr.datasystem.kv_client import ReadParam

from ascend_store import hostcopy
from ascend_store.backend import Backend, Item, Result, Threads
from ascend_store.core.errors import StoreError
from ascend_store_yuanrong.config import Config

logger = logging.getLogger(__name__)

_EXCLUSIVE = "enable_exclusive_connection"
_NOT_FOUND, _OUT_OF_MEMORY = "Key not found", "Out of memory"
_MIN_CONNECT_MS = 500
_MAX_REMEMBERED = 1 << 17
_KEYS_PER_TOUCH = 32


class YuanrongError(StoreError):
    """The library has one exception for everything, with the code at the start of its text."""

    def __init__(self, error: RuntimeError) -> None:
        super().__init__("Yuanrong: " + str(error).partition("\n")[0])
        match = re.match(r"code: \[(.*?)\]", str(error))
        self.code = match[1] if match else ""


class YuanrongBackend(Backend):
    max_keys = 256
    writes_late = False
    reconnects = True

    def __init__(self, config: Config, timeout_s: float) -> None:
        # A full worker says so only when the request's time is up: let that precede the deadline.
        request_ms = max(1, int(timeout_s * 750))
        request_ms = min(request_ms, config.request_timeout_ms or request_ms)
        self._slow_s = request_ms / 1000 * 0.75
        self._client = KVClient(
            *config.worker,
            max(_MIN_CONNECT_MS, config.connect_timeout_ms or int(timeout_s * 1000)),
            req_timeout_ms=request_ms,
            **_exclusive_connection(config),
        )
        _call(self._client.init)
        self._local: OrderedDict[str, bool] = OrderedDict()
        """Keys that we put or got, so that our own worker has a copy."""
        self._local_lock = threading.Lock()
        self._toucher = Threads(1, "yuanrong-touch")

    def never_destroy(self) -> None:
        """Its destructor waits for a stalled worker, with the GIL, and heeds no timeout."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._client))

    def close(self) -> None:
        self._toucher.close()
        self._client = None

    def _exists(self, keys: list[str]) -> list[Result]:
        results = self._peek(keys)
        with self._local_lock:
            local = [
                key
                for key, result in zip(keys, results, strict=True)
                if self._local.pop(key, False) and result is Result.OK
            ]
        for first in range(0, len(local), _KEYS_PER_TOUCH):
            self._toucher.submit(partial(self._touch, local[first : first + _KEYS_PER_TOUCH]))
        return results

    def _peek(self, keys: list[str]) -> list[Result]:
        start = time.monotonic()
        found = _call(self._client.exist, keys)
        absent = Result.FAILED if self._gave_up(start) else Result.MISSING
        return [Result.OK if is_found else absent for is_found in found]

    def _put(self, items: list[Item]) -> list[Result]:
        """This overwrites, which also mends a key that is still listed for a dead worker."""
        keys, addresses, sizes = map(list, zip(*items, strict=True))
        try:
            buffers = _call(self._client.mcreate, keys, sizes, WriteMode.NONE_L2_CACHE_EVICT)
            _copy([_address(buffer.MutableData()) for buffer in buffers], addresses, sizes)
            start = time.monotonic()
            _call(self._client.mset_buffer, buffers)
        except YuanrongError as error:
            if error.code != _OUT_OF_MEMORY:
                raise
            return [Result.FULL] * len(items)
        if self._gave_up(start):
            return [Result.FAILED] * len(items)
        self._remember(keys)
        return [Result.OK] * len(items)

    def _get_into(self, items: list[Item]) -> list[Result]:
        """Among hits, a miss and a failure look alike. Only a get that finds nothing says why."""
        start = time.monotonic()
        try:
            buffers = _call(self._client.get_buffers, [item.key for item in items])
        except YuanrongError as error:
            if error.code not in (_NOT_FOUND, _OUT_OF_MEMORY):
                raise
            is_miss = error.code == _NOT_FOUND and not self._gave_up(start)
            return [Result.MISSING if is_miss else Result.FAILED] * len(items)
        gave_up = self._gave_up(start)
        results = self._fill(items, buffers)
        del buffers  # the worker cannot evict what we hold
        unknown = [i for i, result in enumerate(results) if result is Result.FAILED]
        if 0 < len(unknown) < len(items) and not gave_up:
            for i, result in zip(unknown, self._get_into([items[i] for i in unknown]), strict=True):
                results[i] = result
        return results

    def _remove(self, keys: list[str]) -> list[Result]:
        failed = set(_call(self._client.delete, keys))
        return [Result.FAILED if key in failed else Result.OK for key in keys]

    def _fill(self, items: list[Item], buffers: list[Any]) -> list[Result]:
        results, hits, sources = [], [], []
        for item, buffer in zip(items, buffers, strict=True):
            if buffer is None:
                results.append(Result.FAILED)
            elif buffer.GetSize() != item.size_bytes:
                results.append(Result.WRONG_SIZE)
            else:
                results.append(Result.OK)
                hits.append(item)
                sources.append(_address(buffer))
        _copy([hit.address for hit in hits], sources, [hit.size_bytes for hit in hits])
        self._remember(hit.key for hit in hits)
        return results

    def _gave_up(self, start: float) -> bool:
        """A worker tries a dead peer until the request's time is nearly up. It may then answer
        for the keys that it could reach, with no error for the rest.
        """
        return time.monotonic() - start > self._slow_s

    def _touch(self, keys: list[str]) -> None:
        """`exist` does not count as a use, but reading a byte does. That takes several times as
        long, so no lookup waits for it. An error here only lets the keys age.
        """
        self._client.read([ReadParam(key, 0, 1) for key in keys])
        self._remember(keys)

    def _remember(self, keys: Iterable[str]) -> None:
        with self._local_lock:
            self._local.update(dict.fromkeys(keys, True))
            while len(self._local) > _MAX_REMEMBERED:
                self._local.popitem(last=False)


def _exclusive_connection(config: Config) -> dict[str, bool]:
    """Return `KVClient`'s keyword for an exclusive connection, which Yuanrong 0.9.1 removed."""
    if not config.is_exclusive:
        return {}
    if _EXCLUSIVE not in inspect.signature(KVClient).parameters:
        logger.warning("%s has no effect: this release of Yuanrong has removed it", _EXCLUSIVE)
        return {}
    return {_EXCLUSIVE: True}


def _call(method: Callable[..., Any], *arguments: object) -> Any:
    try:
        return method(*arguments)
    except RuntimeError as error:
        raise YuanrongError(error) from None


def _address(buffer: Any) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


def _copy(targets: Sequence[int], sources: Sequence[int], sizes: Sequence[int]) -> None:
    """In one call, since each return to Python may wait for another thread's library call."""
    to, origin, size = np.array([targets, sources, sizes], np.int64)
    hostcopy.copy(hostcopy.Places.at(to), hostcopy.Places.at(origin), size)
