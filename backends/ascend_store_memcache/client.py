"""Memcache's `DistributedObjectStore`, on host memory."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ascend_store.backend import Backend, Item, Result
from ascend_store.core.errors import StoreError

GLOBAL_TO_HOST, HOST_TO_GLOBAL = 2, 3
ERROR, NO_OBJECT, NO_KEY = -1, -3007, -3102
MAX_REGISTERED_BYTES = 1 << 40
"""The library refuses to register a larger region in one call."""
_NO_LEASE = 0


class MemcacheBackend(Backend):
    """A put or a get gives the same codes for an outage as for much else, so a failure is followed
    by a question to the MetaService, which raises if that is away.
    """

    max_keys = 512
    reconnects = True

    def __init__(self, store: Any, uses_tcp: bool = False) -> None:
        self._store, self._uses_tcp = store, uses_tcp
        self._seams: list[int] = []
        """The addresses at which two registered pieces of one region meet."""

    def register(self, address: int, size_bytes: int) -> None:
        """Over TCP the library needs no registration, and would serve the region to its peers."""
        if self._uses_tcp:
            return
        end = address + size_bytes
        starts = range(address, end, MAX_REGISTERED_BYTES)
        for start in starts:
            if code := self._store.register_buffer(start, min(MAX_REGISTERED_BYTES, end - start)):
                raise StoreError(f"Memcache could not register the pool's memory (code {code})")
        self._seams += starts[1:]

    def exists(self, keys: Sequence[str]) -> list[Result]:
        """Each key goes to the front of the LRU list in turn, so the most valuable goes last."""
        return super().exists(keys[::-1])[::-1]

    def close(self) -> None:
        self._store.close()

    def _exists(self, keys: list[str]) -> list[Result]:
        return _decode(self._store.batch_is_exist(keys), keys, {1: Result.OK, 0: Result.MISSING})

    def _put(self, items: list[Item]) -> list[Result]:
        codes = _one_each(
            self._store.batch_put_from_layers(*self._ranges(items), HOST_TO_GLOBAL), items
        )
        if any(codes):
            self._exists([items[0].key])
        return [{0: Result.OK, ERROR: Result.FULL}.get(code, Result.FAILED) for code in codes]

    def _get_into(self, items: list[Item]) -> list[Result]:
        codes = _one_each(
            self._store.batch_get_into_layers(*self._ranges(items), GLOBAL_TO_HOST), items
        )
        results = [Result.MISSING if code else Result.OK for code in codes]
        if unclear := [i for i, code in enumerate(codes) if code not in (0, NO_OBJECT)]:
            found = self._store.batch_get_key_info([items[i].key for i in unclear], _NO_LEASE)
            for i, info in zip(unclear, _one_each(found, unclear), strict=True):
                if info.size() == items[i].size_bytes or (not info.size() and codes[i] != ERROR):
                    results[i] = Result.FAILED
                elif info.size():
                    results[i] = Result.WRONG_SIZE
        return results

    def _remove(self, keys: list[str]) -> list[Result]:
        return _decode(self._store.remove_batch(keys), keys, {0: Result.OK, NO_KEY: Result.OK})

    def _ranges(self, items: list[Item]) -> tuple[list[str], list[list[int]], list[list[int]]]:
        """Return the keys, and the addresses and sizes of each value's layers.

        A value is one layer, unless it lies across a seam: each layer must be in one piece.
        """
        addresses, sizes = [], []
        for _, start, size_bytes in items:
            end = start + size_bytes
            cuts = [start, *(seam for seam in self._seams if start < seam < end), end]
            addresses.append(cuts[:-1])
            sizes.append([after - before for before, after in pairwise(cuts)])
        return [item.key for item in items], addresses, sizes


def _one_each(answers: list[Any], asked: Sequence[object]) -> list[Any]:
    """A batch that fails as a whole may be answered with one code, or with nothing."""
    if len(answers) != len(asked):
        raise StoreError(f"Memcache failed a whole batch: it answered {answers[:1]}")
    return answers


def _decode(codes: list[int], keys: list[str], meanings: dict[int, Result]) -> list[Result]:
    if meanings.keys().isdisjoint(_one_each(codes, keys)):
        raise StoreError(f"Memcache's MetaService gave no answer (code {codes[0]})")
    return [meanings.get(code, Result.FAILED) for code in codes]
