"""The client that stores the pool's values as Redis strings."""

from collections.abc import Iterator, Sequence
from typing import Any

from ascend_store.backend import Backend, Item, Result, is_record
from ascend_store.core.math import cdiv
from ascend_store_redis.budget import Budget
from ascend_store_redis.connections import (
    Connections,
    ErrorReply,
    get_command,
    get_range_command,
    key_commands,
    set_commands,
)
from ascend_store_redis.index import Entry, cost_of
from ascend_store_redis.url import Url

_MAX_GET_BYTES = 4 << 20
"""The most bytes to request at a time. A larger value is read in ranges.

Redis copies all replies before it sends any, so asking for more is slower. From 8 MiB on, its
allocator also maps fresh memory for each reply, and the page faults quadruple its CPU time. The
copies count against `maxmemory`, so a small server is asked for less.
"""
_EXISTS_RESULTS = {1: Result.OK, 0: Result.MISSING}
_GET_RESULTS = {True: Result.OK, False: Result.WRONG_SIZE, None: Result.MISSING}


class RedisBackend(Backend):
    """A connected Redis client that keeps the pool's pages within a `Budget`."""

    max_keys = 4096
    writes_late = False

    def __init__(self, url: Url, timeout_s: float) -> None:
        self._connections = Connections(url, timeout_s)
        self._may_get_ranges = True
        try:
            self._budget = Budget(self._connections, url.size_bytes, timeout_s)
        except BaseException:
            self._connections.close()
            raise

    def status(self) -> dict[str, int]:
        return self._budget.stats

    def close(self) -> None:
        self._budget.close()
        self._connections.close()

    def _exists(self, keys: list[str]) -> list[Result]:
        """Check the keys with TOUCH, which unlike EXISTS refreshes them in Redis's own LRU."""
        replies = self._connections.run(key_commands(b"TOUCH", map(str.encode, keys)))
        results = [
            _EXISTS_RESULTS[reply] if reply in _EXISTS_RESULTS else _failure(reply)
            for reply in replies
        ]
        self._record_hits(keys, results)
        return results

    def _peek(self, keys: list[str]) -> list[Result]:
        """Return whether each key exists, using EXISTS so that Redis does not count the check as a
        use of the key. Fall back to TOUCH, which does count, if the ACL forbids EXISTS.
        """
        replies = self._connections.run(key_commands(b"EXISTS", map(str.encode, keys)))
        if all(reply in _EXISTS_RESULTS for reply in replies):
            return [_EXISTS_RESULTS[reply] for reply in replies]
        return self._exists(keys)

    def _put(self, items: list[Item]) -> list[Result]:
        results: dict[Item, Result] = {}
        if records := [item for item in items if is_record(item.key)]:
            results.update(zip(records, self._write(records, are_pages=False), strict=True))
        for pages in self._batches([item for item in items if item not in results]):
            results.update(zip(pages, self._write(pages, are_pages=True), strict=True))
        return [results[item] for item in items]

    def _get_into(self, items: list[Item]) -> list[Result]:
        results: list[Result] = []
        step_bytes = min(_MAX_GET_BYTES, 4 * self._budget.batch_bytes)
        step = max(1, step_bytes // max(item.size_bytes for item in items))
        for start in range(0, len(items), step):
            batch = items[start : start + step]
            if batch[0].size_bytes > step_bytes and self._get_ranges(batch[0], step_bytes):
                results.append(Result.OK)
                continue
            replies = self._connections.run([get_command(i.key.encode(), i.view()) for i in batch])
            results += [_GET_RESULTS[r] if r in _GET_RESULTS else _failure(r) for r in replies]
        self._record_hits([item.key for item in items], results)
        return results

    def _get_ranges(self, item: Item, max_bytes: int) -> bool:
        """Read a value in ranges of at most `max_bytes`, and return whether that worked. If not, a
        GET must tell why, because GETRANGE treats a missing value like a short one.

        A value is never overwritten, but it may be evicted and stored again between two ranges. The
        mixture then fails the shard's checksum, and is a miss.
        """
        if not self._may_get_ranges:
            return False
        key, view = item.key.encode(), item.view()
        range_bytes = cdiv(len(view), cdiv(len(view), max_bytes))
        for first in range(0, len(view), range_bytes):
            end = first + range_bytes
            # The last range asks for a byte too many, which only a longer value has.
            last = end - 1 if end < len(view) else len(view)
            (reply,) = self._connections.run([get_range_command(key, first, last, view[first:end])])
            if reply is not True:
                if isinstance(reply, ErrorReply) and reply.code in ("NOPERM", "ERR"):
                    self._may_get_ranges = False
                return False
        return True

    def _remove(self, keys: list[str]) -> list[Result]:
        replies = self._connections.run(key_commands(b"UNLINK", map(str.encode, keys)))
        results = [Result.OK if reply in _EXISTS_RESULTS else _failure(reply) for reply in replies]
        self._budget.forget([key for key, reply in zip(keys, replies, strict=True) if reply == 1])
        return results

    def _batches(self, items: list[Item]) -> Iterator[list[Item]]:
        """Split the items into batches that are small enough for the budget to admit at once."""
        batch: list[Item] = []
        batch_bytes = 0
        for item in items:
            if batch and batch_bytes + cost_of(item.size_bytes) > self._budget.batch_bytes:
                yield batch
                batch, batch_bytes = [], 0
            batch.append(item)
            batch_bytes += cost_of(item.size_bytes)
        if batch:
            yield batch

    def _write(self, items: list[Item], are_pages: bool) -> list[Result]:
        """Store the items. After an OOM error, make room and try once more."""
        replies = self._set(items, are_pages)
        errors = (reply for reply in replies if isinstance(reply, ErrorReply))
        if out_of_memory := next((error for error in errors if error.code == "OOM"), None):
            self._budget.on_out_of_memory(out_of_memory)
            replies = self._set(items, are_pages)
        return [self._set_result(reply) for reply in replies]

    def _set(self, items: list[Item], are_pages: bool) -> list[Any]:
        """Write the items. Return Redis's reply for each, or the budget's reason to refuse them."""
        options: Sequence[bytes] = [b"NX"]
        entries = [Entry(item.key.encode(), cost_of(item.size_bytes)) for item in items]
        if are_pages:
            if refusal := self._budget.admit_pages(entries):
                return [refusal] * len(items)
            options = self._budget.page_options
        else:
            self._budget.admit_records(entries)
        values = {item.key.encode(): item.view() for item in items}
        return self._connections.run(set_commands(values, options))

    def _set_result(self, reply: Any) -> Result:
        if isinstance(reply, ErrorReply):
            if not reply.is_write_refusal:
                return _failure(reply)
            reply = reply.message
        if isinstance(reply, str):
            self.refusal = reply
            return Result.FULL
        return Result.OK

    def _record_hits(self, keys: list[str], results: list[Result]) -> None:
        pairs = zip(keys, results, strict=True)
        self._budget.record_hits([key for key, result in pairs if result is Result.OK])


def _failure(error: ErrorReply) -> Result:
    """Return the result for an error that concerns one key. Raise any other error as an outage."""
    if error.code == "WRONGTYPE":
        return Result.WRONG_SIZE
    if error.is_write_refusal or error.code in ("MOVED", "ASK"):
        return Result.FAILED
    raise error.as_outage()
