"""The client, which wraps Memcache's `DistributedObjectStore` for values in host memory."""

from collections.abc import Sequence
from typing import Any

from ascend_store.backend import Backend, Item, Result
from ascend_store.core.errors import StoreError

GLOBAL_TO_HOST, HOST_TO_GLOBAL = 2, 3
ERROR, NO_OBJECT, NO_KEY = -1, -3007, -3102
_NO_LEASE = 0


class MemcacheBackend(Backend):
    """A connected Memcache client.

    A put or a get returns the same codes for an outage as for many other failures. So after a
    failure this client queries the MetaService, and raises `StoreError` if that is down.
    """

    max_keys = 512
    reconnects = True

    def __init__(self, store: Any, uses_tcp: bool = False) -> None:
        self._store, self._uses_tcp = store, uses_tcp

    @property
    def needs_registration(self) -> bool:
        return not self._uses_tcp

    def register(self, address: int, size_bytes: int) -> None:
        """Register a range of host memory with the library, so that it can transfer values to and
        from that range. Do nothing over TCP, where registering would only expose the range to
        peers.
        """
        if not self._uses_tcp and (code := self._store.register_buffer(address, size_bytes)):
            raise StoreError(f"Memcache could not register the pool's memory (code {code})")

    def exists(self, keys: Sequence[str]) -> list[Result]:
        """Check the keys in reverse order, so that the first key ends up most recently used."""
        return super().exists(keys[::-1])[::-1]

    def close(self) -> None:
        self._store.close()

    def _exists(self, keys: list[str]) -> list[Result]:
        return _decode(self._store.batch_is_exist(keys), keys, {1: Result.OK, 0: Result.MISSING})

    def _put(self, items: list[Item]) -> list[Result]:
        codes = _check_length(
            self._store.batch_put_from_layers(*_layers(items), HOST_TO_GLOBAL), items
        )
        if any(codes):
            self._exists([items[0].key])
        return [{0: Result.OK, ERROR: Result.FULL}.get(code, Result.FAILED) for code in codes]

    def _get_into(self, items: list[Item]) -> list[Result]:
        codes = _check_length(
            self._store.batch_get_into_layers(*_layers(items), GLOBAL_TO_HOST), items
        )
        results = [Result.MISSING if code else Result.OK for code in codes]
        if unclear := [i for i, code in enumerate(codes) if code not in (0, NO_OBJECT)]:
            found = self._store.batch_get_key_info([items[i].key for i in unclear], _NO_LEASE)
            for i, info in zip(unclear, _check_length(found, unclear), strict=True):
                if info.size() == items[i].size_bytes or (not info.size() and codes[i] != ERROR):
                    results[i] = Result.FAILED
                elif info.size():
                    results[i] = Result.WRONG_SIZE
        return results

    def _remove(self, keys: list[str]) -> list[Result]:
        return _decode(self._store.remove_batch(keys), keys, {0: Result.OK, NO_KEY: Result.OK})


def _layers(items: list[Item]) -> tuple[list[str], list[list[int]], list[list[int]]]:
    """Return the keys, and the addresses and sizes of each value's *layers*. That is the library's
    word for the address ranges of a value, of which the pool's values have one.
    """
    keys = [item.key for item in items]
    return keys, [[item.address] for item in items], [[item.size_bytes] for item in items]


def _check_length(replies: list[Any], requests: Sequence[object]) -> list[Any]:
    """Return `replies` unchanged, or raise `StoreError` unless there is one for each request. When
    a whole call fails, the library returns a single code or none.
    """
    if len(replies) != len(requests):
        raise StoreError(f"Memcache failed a whole batch: it answered {replies[:1]}")
    return replies


def _decode(codes: list[int], keys: list[str], results_by_code: dict[int, Result]) -> list[Result]:
    """Convert the library's code for each key to a `Result`. A code that is not in
    `results_by_code` becomes `FAILED`.

    If none of the codes is in `results_by_code`, raise `StoreError`, because that means that
    Memcache's metadata server (the MetaService) is down.
    """
    if results_by_code.keys().isdisjoint(_check_length(codes, keys)):
        raise StoreError(f"Memcache's MetaService gave no answer (code {codes[0]})")
    return [results_by_code.get(code, Result.FAILED) for code in codes]
