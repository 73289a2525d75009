"""The search for strays, which are pages that the index lacks.

Strays come from a release that kept no index, from a server that has evicted the index itself, and
from a put that races with the eviction of the same page. Nothing else would ever remove them.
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
    first_entries,
)
from ascend_store_redis.url import Address

_TURN_KEY = INDEX_PREFIX + b"sweep"
"""While this key exists, a client is sweeping or has lately finished, so the others need not."""
_INHERITED_KEY = INDEX_PREFIX + b"inherited"
_TURN_S, _INTERVAL_S = 10, 300
_KEYS_PER_STEP = b"256"
_HEADER_END = b"%d" % (shard_format.HEADER_BYTES - 1)


class Sweep:
    """Scans the primaries a step at a time. It touches only keys that are named as pages are."""

    def __init__(self, connections: Connections, index: SharedIndex) -> None:
        self._connections, self._index = connections, index
        self.expects_strays = False
        """Whether the pass in progress is likely to find strays."""
        self._cursors: dict[Address, bytes] = {}
        """The primaries that the pass in progress has not finished."""
        self._next_turn_at = 0.0
        self._adopted_bytes = 0
        """The cost of the strays that the pass in progress has adopted."""
        self._relief_cursors: dict[Address, bytes] = {}
        self._next_relief_at: dict[Address, float] = {}

    def adopt_strays(self) -> bool:
        """Add the next few strays to the index. Return False if no pass is due or in progress."""
        primaries = self._connections.primaries
        if not self._cursors and time.monotonic() >= self._next_turn_at:
            self._next_turn_at = time.monotonic() + _TURN_S
            if self._hold_turn(_TURN_S, b"NX"):
                self._cursors, self._adopted_bytes = dict.fromkeys(primaries, b"0"), 0
        self._cursors = {node: at for node, at in self._cursors.items() if node in primaries}
        if not self._cursors:
            self.expects_strays = False
            return False
        node = next(iter(self._cursors))
        cursor, strays = self._scan(node, self._cursors[node])
        self.expects_strays |= bool(strays)
        if strays and self._index.adopt(strays):
            return False  # the server refuses writes, so this step is repeated later
        self._adopted_bytes += sum(entry.cost_bytes for entry in strays)
        if strays and self._adopted_bytes > self.inherited_bytes():
            self._connections.run([command(b"SET", _INHERITED_KEY, b"%d" % self._adopted_bytes)])
        self._cursors[node] = cursor
        if cursor == b"0":
            del self._cursors[node]
        self._hold_turn(_TURN_S if self._cursors else _INTERVAL_S)
        return True

    def inherited_bytes(self) -> int:
        """Return the most that any client's pass has adopted. The server has room for that much."""
        (reply,) = self._connections.run([command(b"GET", _INHERITED_KEY)])
        return int(reply) if isinstance(reply, bytes) and reply.isdigit() else 0

    def delete_strays(self, node: Address, wanted_bytes: int) -> bool:
        """Delete the oldest of the next few strays, on a server that is too full to index them.

        This writes nothing. Return False if a whole pass has lately found none.
        """
        if time.monotonic() < self._next_relief_at.get(node, 0.0):
            return False
        cursor, strays = self._scan(node, self._relief_cursors.get(node, b"0"))
        if strays:
            victims = first_entries(sorted(strays, key=strays.__getitem__), wanted_bytes)
            self._connections.run(key_commands(b"UNLINK", (key for key, _ in victims)))
            self._cursors = dict.fromkeys(self._connections.primaries, b"0")  # to adopt the rest
            self.expects_strays = True
            return True
        self._relief_cursors[node] = cursor
        if cursor == b"0":
            self._next_relief_at[node] = time.monotonic() + _TURN_S
        return cursor != b"0"

    def _hold_turn(self, seconds: int, *options: bytes) -> bool:
        hold = command(b"SET", _TURN_KEY, b"", b"EX", b"%d" % seconds, *options)
        return self._connections.run([hold]) == [b"OK"]

    def _scan(self, node: Address, cursor: bytes) -> tuple[bytes, Mapping[Entry, float]]:
        """Return the next cursor, and the strays before it with the times when they were saved."""
        scan = command(b"SCAN", cursor, b"MATCH", KEY_PREFIX + b"*", b"COUNT", _KEYS_PER_STEP)
        (reply,) = self._connections.run_on([node], scan)
        if not isinstance(reply, list):  # this login may not scan
            return b"0", {}
        keys = [key for key in reply[1] if _is_page(key.decode(errors="replace"))]
        sizes = self._connections.run(key_commands(b"STRLEN", keys))
        strays = self._index.unlisted(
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
