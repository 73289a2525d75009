"""The client, which wraps Yuanrong's `KVClient`.

Every call of `KVClient` holds the GIL. So batches are small, and values are copied outside those
calls, directly to or from the worker's shared memory.
"""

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
from ascend_store_yuanrong.config import YuanrongConfig

logger = logging.getLogger(__name__)

_EXCLUSIVE = "enable_exclusive_connection"
_NOT_FOUND, _OUT_OF_MEMORY = "Key not found", "Out of memory"
_MIN_CONNECT_MS = 500
_MAX_LOCAL_KEYS = 1 << 17
_KEYS_PER_TOUCH = 32


class YuanrongError(StoreError):
    """An error of the library, which raises only `RuntimeError`, with a code in the message."""

    def __init__(self, error: RuntimeError) -> None:
        super().__init__("Yuanrong: " + str(error).partition("\n")[0])
        match = re.match(r"code: \[(.*?)\]", str(error))
        self.code = match[1] if match else ""


class YuanrongBackend(Backend):
    """A client that is connected to this host's Yuanrong worker."""

    max_keys = 256
    writes_late = False
    reconnects = True

    def __init__(self, config: YuanrongConfig, timeout_s: float) -> None:
        # A full worker reports that only when the request times out, so the request's timeout must
        # be shorter than the pool's.
        request_ms = max(1, int(timeout_s * 750))
        request_ms = min(request_ms, config.request_timeout_ms or request_ms)
        self._timeout_threshold_s = request_ms / 1000 * 0.75
        self._client = KVClient(
            *config.worker,
            max(_MIN_CONNECT_MS, config.connect_timeout_ms or int(timeout_s * 1000)),
            req_timeout_ms=request_ms,
            **_exclusive_connection(config),
        )
        _call(self._client.init)
        self._local_keys: OrderedDict[str, bool] = OrderedDict()
        """The keys that this client has put or read, of which this host's worker has a copy."""
        self._local_lock = threading.Lock()
        self._toucher = Threads(1, "yuanrong-touch")

    def never_destroy(self) -> None:
        """Keep the library's `KVClient` alive forever, so that its destructor never runs. The
        destructor would wait for a stalled Yuanrong worker with the GIL held and with no timeout.
        """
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
                if self._local_keys.pop(key, False) and result is Result.OK
            ]
        for first in range(0, len(local), _KEYS_PER_TOUCH):
            self._toucher.submit(partial(self._touch, local[first : first + _KEYS_PER_TOUCH]))
        return results

    def _peek(self, keys: list[str]) -> list[Result]:
        start = time.monotonic()
        found = _call(self._client.exist, keys)
        absent = Result.FAILED if self._timed_out(start) else Result.MISSING
        return [Result.OK if is_found else absent for is_found in found]

    def _put(self, items: list[Item]) -> list[Result]:
        """Store values, and return a `Result` for each. Existing keys are overwritten, which
        repairs a key whose metadata still points to a Yuanrong worker that has died.
        """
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
        if self._timed_out(start):
            return [Result.FAILED] * len(items)
        self._record_local(keys)
        return [Result.OK] * len(items)

    def _get_into(self, items: list[Item]) -> list[Result]:
        """Read values, and read the absent keys again to learn why they were absent.

        In a batch with hits, the library reports a miss and a failure in the same way. It gives the
        cause only when a get finds nothing at all.
        """
        start = time.monotonic()
        try:
            buffers = _call(self._client.get_buffers, [item.key for item in items])
        except YuanrongError as error:
            if error.code not in (_NOT_FOUND, _OUT_OF_MEMORY):
                raise
            is_miss = error.code == _NOT_FOUND and not self._timed_out(start)
            return [Result.MISSING if is_miss else Result.FAILED] * len(items)
        timed_out = self._timed_out(start)
        results = self._fill(items, buffers)
        del buffers  # the worker cannot evict a value while its buffer is referenced
        unknown = [i for i, result in enumerate(results) if result is Result.FAILED]
        if 0 < len(unknown) < len(items) and not timed_out:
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
        self._record_local(hit.key for hit in hits)
        return results

    def _timed_out(self, start: float) -> bool:
        """Return whether a call took so long that the worker probably timed out on a peer.

        A worker retries a dead peer until the request has almost timed out. It may then reply for
        the keys that it could reach, with no error for the others.
        """
        return time.monotonic() - start > self._timeout_threshold_s

    def _touch(self, keys: list[str]) -> None:
        """Mark these keys as recently used in the Yuanrong worker's eviction order, by reading one
        byte of each. A read is needed because the library's `exist` does not count as a use.

        This runs on a background thread, because a read takes several times as long as `exist`. If
        it fails, the only effect is that the keys may be evicted sooner.
        """
        self._client.read([ReadParam(key, 0, 1) for key in keys])
        self._record_local(keys)

    def _record_local(self, keys: Iterable[str]) -> None:
        with self._local_lock:
            self._local_keys.update(dict.fromkeys(keys, True))
            while len(self._local_keys) > _MAX_LOCAL_KEYS:
                self._local_keys.popitem(last=False)


def _exclusive_connection(config: YuanrongConfig) -> dict[str, bool]:
    """Return the keyword argument that asks `KVClient` for an exclusive connection. Return an empty
    dict if none is configured, or if the installed release lacks the keyword, which Yuanrong 0.9.1
    removed.
    """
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
    """Copy all ranges in one call, since each return to Python may have to wait for the GIL."""
    target_addresses, source_addresses, size = np.array([targets, sources, sizes], np.int64)
    hostcopy.copy(hostcopy.Places.at(target_addresses), hostcopy.Places.at(source_addresses), size)
