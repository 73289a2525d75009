"""A backend that stores its values in this process's memory."""

import threading

from ascend_store.backend import Backend, Result
from ascend_store.backend.conformance import MiB

OK, MISSING, WRONG_SIZE = Result.OK, Result.MISSING, Result.WRONG_SIZE


class InMemory(Backend):
    """A backend in a dict, which evicts its oldest values when it is full."""

    capacity_bytes = 16 * MiB

    def __init__(self):
        self.values, self.used_bytes, self.lock = {}, 0, threading.Lock()

    def _exists(self, keys):
        return [OK if key in self.values else MISSING for key in keys]

    def _put(self, items):
        with self.lock:
            return [OK if item.key in self.values else self.store(item) for item in items]

    def _get_into(self, items):
        return [
            self.load(i, self.values[i.key]) if i.key in self.values else MISSING for i in items
        ]

    def _remove(self, keys):
        with self.lock:
            self.used_bytes -= sum(len(self.values.pop(key, b"")) for key in keys)
        return [OK] * len(keys)

    def store(self, item):
        while self.used_bytes + item.size_bytes > self.capacity_bytes:
            self.used_bytes -= len(self.values.pop(next(iter(self.values))))
        self.values[item.key] = bytes(item.view())
        self.used_bytes += item.size_bytes
        return OK

    def load(self, item, value):
        if len(value) != item.size_bytes:
            return WRONG_SIZE
        item.view()[:] = value
        return OK
