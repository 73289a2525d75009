"""The search for strays, which are pages that the index lacks.

A stray results from a release that kept no index, from a server that has evicted the index itself,
or from a put that races with the eviction of the same page. The sweep *adopts* strays, which means
that it adds them to the index. Nothing else would ever remove them.
"""

import time
from collections.abc import Mapping

from ascend_store.backend import is_record
from ascend_store.core import shard_format
from ascend_store_redis.connections import Connections, command, key_commands
from ascend_store_redis.index import (
    INDEX_PREFIX,
    KEY_PREFIX,
    Entry,
    SharedIndex,
    cost_of,
    eviction_batch,
)
from ascend_store_redis.url import Address

_LOCK_KEY = INDEX_PREFIX + b"sweep"
"""While this key exists, one client is sweeping or has recently finished, so no other starts."""
_INHERITED_KEY = INDEX_PREFIX + b"inherited"
_LOCK_TTL_S, _INTERVAL_S = 10, 300
_KEYS_PER_STEP = b"256"
_HEADER_END = b"%d" % (shard_format.HEADER_BYTES - 1)


class Sweep:
    """Scans the Redis primaries, in small steps, for *strays*: pages that the LRU index lacks. It
    touches only keys that are named like the pool's pages.
    """

    def __init__(self, connections: Connections, index: SharedIndex) -> None:
        self._connections, self._index = connections, index
        self.expects_strays = False
        """Whether the current scan of Redis's keys is likely to find pages that the index lacks."""
        self._cursors: dict[Address, bytes] = {}
        """The SCAN cursor of each primary whose keys the current scan has not finished."""
        self._next_lock_attempt_at = 0.0
        self._adopted_bytes = 0
        """The Redis memory used by the pages that the current scan has added to the index."""
        self._delete_cursors: dict[Address, bytes] = {}
        self._next_delete_at: dict[Address, float] = {}

    def adopt_strays(self) -> bool:
        """Scan a few more keys, and index the pages among them that the index lacks. Return False
        if no scan is due or in progress.
        """
        primaries = self._connections.primaries
        if not self._cursors and time.monotonic() >= self._next_lock_attempt_at:
            self._next_lock_attempt_at = time.monotonic() + _LOCK_TTL_S
            if self._set_lock(_LOCK_TTL_S, b"NX"):
                self._cursors, self._adopted_bytes = dict.fromkeys(primaries, b"0"), 0
        self._cursors = {server: at for server, at in self._cursors.items() if server in primaries}
        if not self._cursors:
            self.expects_strays = False
            return False
        server = next(iter(self._cursors))
        cursor, strays = self._scan(server, self._cursors[server])
        self.expects_strays |= bool(strays)
        if strays and self._index.adopt(strays):
            return False  # the server refuses writes, so this step is repeated later
        self._adopted_bytes += sum(entry.cost_bytes for entry in strays)
        if strays and self._adopted_bytes > self.inherited_bytes():
            self._connections.run([command(b"SET", _INHERITED_KEY, b"%d" % self._adopted_bytes)])
        self._cursors[server] = cursor
        if cursor == b"0":
            del self._cursors[server]
        self._set_lock(_LOCK_TTL_S if self._cursors else _INTERVAL_S)
        return True

    def inherited_bytes(self) -> int:
        """Return the largest total size of unindexed pages that any client has found in one full
        scan of Redis's keys, or 0 if none has been recorded.

        Redis has already held that much, so a server with no memory limit gets a budget of at least
        this size.
        """
        (reply,) = self._connections.run([command(b"GET", _INHERITED_KEY)])
        return int(reply) if isinstance(reply, bytes) and reply.isdigit() else 0

    def delete_strays(self, server: Address, wanted_bytes: int) -> bool:
        """Free up to about `wanted_bytes` on a server by scanning its next few keys for *strays*
        (pages that the LRU index lacks) and deleting the oldest of them.

        This needs no free memory, so it works on a server that is too full to index the strays.
        Return whether another call may help, which is False if a complete scan has recently found
        no strays.
        """
        if time.monotonic() < self._next_delete_at.get(server, 0.0):
            return False
        cursor, strays = self._scan(server, self._delete_cursors.get(server, b"0"))
        if strays:
            victims = eviction_batch(sorted(strays, key=strays.__getitem__), wanted_bytes)
            self._connections.run(key_commands(b"UNLINK", (key for key, _ in victims)))
            self._cursors = dict.fromkeys(self._connections.primaries, b"0")  # to adopt the rest
            self.expects_strays = True
            return True
        self._delete_cursors[server] = cursor
        if cursor == b"0":
            self._next_delete_at[server] = time.monotonic() + _LOCK_TTL_S
        return cursor != b"0"

    def _set_lock(self, seconds: int, *options: bytes) -> bool:
        set_lock = command(b"SET", _LOCK_KEY, b"", b"EX", b"%d" % seconds, *options)
        return self._connections.run([set_lock]) == [b"OK"]

    def _scan(self, server: Address, cursor: bytes) -> tuple[bytes, Mapping[Entry, float]]:
        """Run one SCAN step on a server. Return the next cursor, and the *strays* found (pages that
        the LRU index lacks), each with the Unix time of its save.
        """
        scan = command(b"SCAN", cursor, b"MATCH", KEY_PREFIX + b"*", b"COUNT", _KEYS_PER_STEP)
        (reply,) = self._connections.run_on([server], scan)
        if not isinstance(reply, list):  # the ACL forbids SCAN
            return b"0", {}
        keys = [key for key in reply[1] if _is_page(key.decode(errors="replace"))]
        sizes = self._connections.run(key_commands(b"STRLEN", keys))
        strays = self._index.find_missing(
            [
                Entry(key, cost_of(size))
                for key, size in zip(keys, sizes, strict=True)
                if isinstance(size, int) and size
            ]
        )
        headers = self._connections.run(
            [command(b"GETRANGE", key, b"0", _HEADER_END) for key, _ in strays]
        )
        return reply[0], {
            entry: shard_format.saved_at(memoryview(header)) if isinstance(header, bytes) else 0.0
            for entry, header in zip(strays, headers, strict=True)
        }


def _is_page(name: str) -> bool:
    return shard_format.key_in(name) is not None and not is_record(name)
