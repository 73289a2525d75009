"""The interface that a lower tier implements: batched calls on keys and ranges of host memory."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar

from ascend_store.core import shard_format

T = TypeVar("T")

RECORD_LAYOUT = b"directory"
"""The marker that identifies a stored value as a record, such as a namespace's epoch.

A page's name in a store is derived in part from its layout. A record has no layout and uses this
marker instead, so `is_record` can tell the two apart by name.
"""


class Result(IntEnum):
    """The outcome of a backend operation, such as a put or a get, for one key or one page."""

    OK = 0
    MISSING = 1
    """The store reported that it has no such key. An unreachable store never gives this result."""
    WRONG_SIZE = 2
    """The stored value's size differs from the item's `size_bytes`. Nothing was written outside the
    item's memory range.
    """
    FULL = 3
    FAILED = 4
    PARTIAL = 5
    """The store has only some of a page's shards. Only `page_io` returns this, never a backend."""
    EXPIRED = 6
    """The page was older than its maximum age, and was removed. Only `page_io` returns this."""


class Item(NamedTuple):
    """A key, and the range of host memory that its value is read from or written to."""

    key: str
    """The value's name, of at most 255 letters, digits, `-` and `_`."""
    address: int
    size_bytes: int

    def view(self) -> memoryview:
        return memoryview((ctypes.c_char * self.size_bytes).from_address(self.address)).cast("B")


def is_record(key: str) -> bool:
    """Return whether a key names a record, such as an epoch, rather than a page.

    If it can, a backend should not evict a record in use to make room for pages, and should accept
    a record even when it is full. Only the name is tested, so this also works on listed keys.
    """
    is_ours = shard_format.key_in(key) is not None
    return is_ours and shard_format.key_in(key, exclude=(RECORD_LAYOUT,)) is None


def one_line(error: BaseException) -> str:
    """Return a library's error as one short line, for a log and for `status`."""
    return " ".join(str(error).split())[:500] or type(error).__name__


class Backend(ABC):
    """A connected client of a key-value store that serves as a lower tier. A value is never empty,
    and once stored it never changes.

    Each call gives one result per key. If the store as a whole cannot be reached, it raises
    instead. Calls come from several threads at once, and may block: at their deadline a node kills
    the process that runs them, and an engine abandons the thread.

    A subclass implements the methods that start with an underscore. Each of them receives 1 to
    `max_keys` distinct keys.
    """

    max_keys = 1024
    writes_late = True
    """Whether the store's client library might still write to an item's memory after `get_into` has
    reported a failure for it. If so, that memory cannot safely be reused.
    """
    refusal = ""
    """The reason that is shown to the operator when a put returns `FULL`."""
    reconnects = False
    """Whether this client works again after an outage. If not, an engine makes a new one."""

    def register(self, address: int, size_bytes: int) -> None:  # noqa: B027 (few need it)
        """Register a memory region with the store's client library, before any put or get uses it.
        If `needs_registration`, the memory of every `Item` lies within a registered region.
        """

    @property
    def needs_registration(self) -> bool:
        """Whether the library can move only registered memory. If so, a node registers small bounce
        buffers and copies each page through them. If not, it registers nothing, and items lie
        anywhere in its memory. By default, a backend that implements `register` needs it.
        """
        return type(self).register is not Backend.register

    def exists(self, keys: Sequence[str]) -> list[Result]:
        """Return `OK` for each key that exists and `MISSING` for each that does not, and mark the
        existing keys as recently used. The result may already be out of date when it is returned.
        """
        return self._each_once(self._exists, keys, keys)

    def peek(self, keys: Sequence[str]) -> list[Result]:
        """Return which keys exist, like `exists`, but without marking them as recently used if the
        store allows that.
        """
        return self._each_once(self._peek, keys, keys)

    def put(self, items: Sequence[Item]) -> list[Result]:
        """Store these values. An existing key gives `OK`, and may keep its old value."""
        return self._each_once(self._put, [item.key for item in items], items)

    def get_into(self, items: Sequence[Item]) -> list[Result]:
        """Read each value into its item's address range."""
        results = self._each_once(self._get_into, [item.key for item in items], items)
        first: dict[str, Item] = {}
        for i, item in enumerate(items):
            filled = first.setdefault(item.key, item)
            if filled.size_bytes != item.size_bytes:
                (results[i],) = self._get_into([item])
            elif filled != item and results[i] is Result.OK:
                ctypes.memmove(item.address, filled.address, item.size_bytes)
        return results

    def remove(self, keys: Sequence[str]) -> list[Result]:
        """Remove these keys. The result is `OK` if a key is gone, whether or not it existed."""
        return self._each_once(self._remove, keys, keys)

    def status(self) -> dict[str, int]:
        """Return figures for `ascend-store status`. This must not block."""
        return {}

    def close(self) -> None:  # noqa: B027 (few need it)
        """Disconnect. The process may also be killed without this call."""

    @abstractmethod
    def _exists(self, keys: list[str]) -> list[Result]: ...

    def _peek(self, keys: list[str]) -> list[Result]:
        return self._exists(keys)

    @abstractmethod
    def _put(self, items: list[Item]) -> list[Result]: ...

    @abstractmethod
    def _get_into(self, items: list[Item]) -> list[Result]: ...

    @abstractmethod
    def _remove(self, keys: list[str]) -> list[Result]: ...

    def _each_once(
        self, call: Callable[[list[T]], list[Result]], keys: Sequence[str], arguments: Sequence[T]
    ) -> list[Result]:
        """Run `call` on batches of at most `max_keys` arguments, and return a result for each of
        `keys`. `arguments[i]` belongs to `keys[i]`.

        A repeated key is passed only once, because storage libraries mishandle duplicates: one
        fills only the last of the key's memory ranges, and another fails the whole batch.
        """
        distinct: dict[str, T] = {}
        for key, argument in zip(keys, arguments, strict=True):
            distinct.setdefault(key, argument)
        batch, results = list(distinct.values()), []
        for start in range(0, len(batch), self.max_keys):
            results += call(batch[start : start + self.max_keys])
        by_key = dict(zip(distinct, results, strict=True))
        return [by_key[key] for key in keys]
