"""Test values, and a client that verifies every byte that a backend returns."""

import random
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from mmap import mmap

import numpy as np

from ascend_store.backend import Backend, Item, Result

OK, MISSING, FULL, FAILED = Result.OK, Result.MISSING, Result.FULL, Result.FAILED
KiB, MiB = 1 << 10, 1 << 20

Value = tuple[str, bytes]
"""A key and its bytes."""

_GUARD = b"\xa5" * 61  # The odd length keeps a backend from relying on aligned ranges.


def new_values(*sizes: int) -> list[Value]:
    """Return random values of these sizes, under keys that no store has seen."""
    return [(f"as1-{uuid.uuid4().hex}-0", random.randbytes(size)) for size in sizes]


def expect(results: Iterable[Result], *allowed: Result) -> None:
    """Assert that there is at least one result, and that each is one of `allowed`."""
    counts = Counter(results)
    assert counts and counts.keys() <= set(allowed), f"got {dict(counts)}, expected {allowed}"


class Client:
    """Calls a backend with ranges of test memory, which have guard bytes between them.

    It is not thread-safe.
    """

    def __init__(self, backend: Backend, memory: memoryview) -> None:
        self.backend = backend
        self.memory = memory
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data

    @classmethod
    def register(cls, backend: Backend, memory: mmap) -> "Client":
        """Register `memory` with the backend, and return a client that uses it."""
        client = cls(backend, memoryview(memory))
        backend.register(client.address, len(memory))
        return client

    def exists(self, values: Sequence[Value]) -> list[Result]:
        return self.backend.exists([key for key, _ in values])

    def remove(self, values: Sequence[Value]) -> list[Result]:
        return self.backend.remove([key for key, _ in values])

    def put(self, values: Sequence[Value]) -> list[Result]:
        items = self._lay_out(values)
        results = self.backend.put(items)
        # Overwrite the ranges, as the node does when it reuses them after a put.
        self._lay_out([(key, bytes(len(data))) for key, data in values])
        return results

    def read(self, values: Sequence[Value]) -> list[tuple[Result, bytes]]:
        """Read the key of each value from the store, and return the result and the bytes for each.

        A value's own bytes only set the size of the buffer that is read into. The test fails if the
        backend writes outside that buffer.
        """
        items = self._lay_out([(key, bytes(len(data))) for key, data in values])
        results = self.backend.get_into(items)
        for key, address, size_bytes in items:
            for start in (address - len(_GUARD), address + size_bytes):
                assert Item(key, start, len(_GUARD)).view() == _GUARD, "wrote outside a range"
        return [(result, bytes(item.view())) for result, item in zip(results, items, strict=True)]

    def get(self, values: Sequence[Value]) -> list[Result]:
        """Read these keys, and fail the test if a hit differs from its value."""
        found = self.read(values)
        pairs = zip(found, values, strict=True)
        wrong = [key for (result, got), (key, data) in pairs if result is OK and got != data]
        assert not wrong, f"a hit with the wrong bytes: {wrong[:3]}"
        return [result for result, _ in found]

    def _lay_out(self, values: Sequence[Value]) -> list[Item]:
        items, end = [], len(_GUARD)
        self.memory[:end] = _GUARD
        for key, data in values:
            items.append(Item(key, self.address + end, len(data)))
            start, end = end, end + len(data) + len(_GUARD)
            self.memory[start:end] = data + _GUARD
        return items
