"""Values for the tests, and a client that checks each byte that it is given."""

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

_GUARD = b"\xa5" * 61  # an odd length, so that no backend gets by on aligned ranges


def new_values(*sizes: int) -> list[Value]:
    """Random bytes, under keys that no store has seen."""
    return [(f"as1-{uuid.uuid4().hex}-0", random.randbytes(size)) for size in sizes]


def expect(results: Iterable[Result], *allowed: Result) -> None:
    counts = Counter(results)
    assert counts and counts.keys() <= set(allowed), f"got {dict(counts)}, expected {allowed}"


class Client:
    """Calls a backend on ranges of its own, with guard bytes between them. For one thread."""

    def __init__(self, backend: Backend, memory: memoryview) -> None:
        self.backend = backend
        self.memory = memory
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data

    @classmethod
    def register(cls, backend: Backend, memory: mmap) -> "Client":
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
        self._lay_out([(key, bytes(len(data))) for key, data in values])  # as the node reuses them
        return results

    def read(self, values: Sequence[Value]) -> list[tuple[Result, bytes]]:
        """What the store has under those keys, read into ranges as long as those values."""
        items = self._lay_out([(key, bytes(len(data))) for key, data in values])
        results = self.backend.get_into(items)
        for key, address, size_bytes in items:
            for start in (address - len(_GUARD), address + size_bytes):
                assert Item(key, start, len(_GUARD)).view() == _GUARD, "wrote outside a range"
        return [(result, bytes(item.view())) for result, item in zip(results, items, strict=True)]

    def get(self, values: Sequence[Value]) -> list[Result]:
        """Fails the test if a hit is not that value."""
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
