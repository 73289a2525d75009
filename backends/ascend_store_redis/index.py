"""The LRU index of the pool's values in Redis.

Redis cannot report how much memory one application uses, or which of its keys is the oldest. The
index answers both questions. It uses no script, no transaction and no clock.
"""

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ascend_store.core import shard_format
from ascend_store_redis.connections import Command, Connections, ErrorReply, command

KEY_PREFIX = b"as%d-" % shard_format.VERSION
"""Every key of the pool starts with this prefix, so one ACL pattern covers them all."""
INDEX_PREFIX = KEY_PREFIX + b"index-"
_OVERHEAD_BYTES = 320
"""The memory that Redis uses for a value's key and for its entry in the index."""
_SMALLEST_BYTES = 1024
_MAX_VICTIMS = 1024


class Entry(NamedTuple):
    """A value's key, and the Redis memory that the value uses (its *cost*)."""

    key: bytes
    cost_bytes: int


@lru_cache(256)
def cost_of(size_bytes: int) -> int:
    """Return the memory that Redis uses for a value.

    Redis's allocator rounds each size up, to one of four size classes per power of two.
    """
    size_bytes = max(size_bytes + 16, _SMALLEST_BYTES)
    step = 1 << ((size_bytes - 1).bit_length() - 3)
    return (size_bytes + step - 1) // step * step + _OVERHEAD_BYTES


class Index(ABC):
    """Tracks the cost of stored values, and the order in which they were last used.

    Within one call, the first key counts as the newest, since it is nearest to a prompt's start.

    An entry is added before its value is written, and removed after its value is deleted. A client
    that is killed in between leaves an entry with no value, which is evicted in turn.
    """

    set_options: tuple[bytes, ...] = (b"NX",)
    """The options of the SET that writes a page."""

    @abstractmethod
    def stored_bytes(self) -> int:
        """Return the Redis memory that all indexed values use, in bytes. This also refreshes the
        cached state that the other methods use.
        """

    @abstractmethod
    def add(self, entries: Sequence[Entry]) -> ErrorReply | None:
        """Add these entries as the newest. Return the server's error if it refuses them."""

    @abstractmethod
    def renew(self, keys: Sequence[bytes]) -> None:
        """Mark these keys as the most recently used. Keys that have no entry are ignored."""

    @abstractmethod
    def oldest(self, wanted_bytes: int) -> list[Entry]:
        """Return the least recently used entries, as candidates for eviction. Stop once their
        values use `wanted_bytes` of memory, or after `_MAX_VICTIMS` entries.
        """

    @abstractmethod
    def remove(self, keys: Sequence[bytes]) -> None:
        """Remove the entries of these keys. Their values are not deleted."""


class SharedIndex(Index):
    """The index that all clients keep together in Redis.

    There is one sorted set for each distinct cost, and a model's pages have only one or two costs.
    So the total is the sum of each set's length times its cost, and there is no counter that could
    drift when a client dies. One more set lists the costs. A score is a logical time: one more than
    the highest score that its writer has seen.
    """

    def __init__(self, connections: Connections, name: bytes) -> None:
        self._connections = connections
        self._prefix = b"%b%b-" % (INDEX_PREFIX, name)
        self._costs_key = self._prefix + b"costs"
        self._costs: list[int] = []
        self._costs_in_use: frozenset[int] = frozenset()
        self._highest_score = 0

    def is_allowed(self) -> bool:
        """Return whether the ACL allows the index's commands. The check changes nothing."""
        key = INDEX_PREFIX + b"none"
        replies = self._connections.run(
            [
                command(b"ZADD", key, b"XX", b"0", b""),
                command(b"ZREM", key, b""),
                command(b"ZSCORE", key, b""),
                command(b"ZCARD", key),
                command(b"ZRANGE", key, b"0", b"0"),
            ]
        )
        return not any(isinstance(r, ErrorReply) and r.code in ("NOPERM", "ERR") for r in replies)

    def stored_bytes(self) -> int:
        while True:
            costs, commands = self._costs, [command(b"ZRANGE", self._costs_key, b"0", b"-1")]
            for key in map(self._set_key, costs):
                commands += [
                    command(b"ZCARD", key),
                    command(b"ZRANGE", key, b"-1", b"-1", b"WITHSCORES"),
                ]
            listed, *replies = self._query(commands)
            self._costs = sorted({*costs, *map(int, listed)})
            if self._costs == costs:
                break
        counts = dict(zip(costs, replies[::2], strict=True))
        self._costs_in_use = frozenset(cost for cost in costs if counts[cost])
        self._highest_score = max(
            [self._highest_score, *(int(float(last[1])) for last in replies[1::2] if last)]
        )
        return sum(cost * count for cost, count in counts.items())

    def add(self, entries: Sequence[Entry]) -> ErrorReply | None:
        return self._add(dict(zip(entries, self._next_scores(len(entries)), strict=True)))

    def adopt(self, saved_at: Mapping[Entry, float]) -> ErrorReply | None:
        """Index pages that the index lacked, as older than all existing entries.

        `saved_at` maps each entry to the Unix time of its save, which orders the new entries.
        Return the server's error if it refuses them.
        """
        return self._add({entry: int(at * 1000) - 2**48 for entry, at in saved_at.items()}, b"NX")

    def find_missing(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the given entries that are not in the index."""
        scores = self._query(
            [command(b"ZSCORE", self._set_key(cost), key) for key, cost in entries]
        )
        return [entry for entry, score in zip(entries, scores, strict=True) if score is None]

    def renew(self, keys: Sequence[bytes]) -> None:
        pairs = zip(self._next_scores(len(keys)), keys, strict=True)
        args = [arg for score, key in pairs for arg in (b"%d" % score, key)]
        self._connections.run(
            [command(b"ZADD", self._set_key(cost), b"XX", *args) for cost in self._costs_in_use]
        )

    def oldest(self, wanted_bytes: int) -> list[Entry]:
        costs, commands = list(self._costs_in_use), []
        for cost in costs:
            last = b"%d" % min(wanted_bytes // cost, _MAX_VICTIMS - 1)
            commands.append(command(b"ZRANGE", self._set_key(cost), b"0", last, b"WITHSCORES"))
        scored = [
            (float(score), Entry(key, cost))
            for cost, reply in zip(costs, self._query(commands), strict=True)
            for key, score in zip(reply[::2], reply[1::2], strict=True)
        ]
        return eviction_batch((entry for _, entry in sorted(scored)), wanted_bytes)

    def remove(self, keys: Sequence[bytes]) -> None:
        self._connections.run(
            [command(b"ZREM", self._set_key(cost), *keys) for cost in self._costs_in_use]
        )

    def _set_key(self, cost_bytes: int) -> bytes:
        return b"%b%d" % (self._prefix, cost_bytes)

    def _next_scores(self, count: int) -> range:
        self._highest_score = newest = self._highest_score + count
        return range(newest, newest - count, -1)

    def _add(self, scores: Mapping[Entry, int], *options: bytes) -> ErrorReply | None:
        args: dict[int, list[bytes]] = defaultdict(list)
        for (key, cost), score in scores.items():
            args[cost] += [b"%d" % score, key]
        self._costs_in_use |= args.keys()
        commands = [command(b"ZADD", self._costs_key, b"%d" % cost, b"%d" % cost) for cost in args]
        commands += [command(b"ZADD", self._set_key(cost), *options, *args[cost]) for cost in args]
        replies = self._connections.run(commands)
        return next((reply for reply in replies if isinstance(reply, ErrorReply)), None)

    def _query(self, commands: Sequence[Command]) -> list[Any]:
        replies = self._connections.run(commands)
        for reply in replies:
            if isinstance(reply, ErrorReply):
                raise reply.as_outage()
        return replies


class PrivateIndex(Index):
    """An in-process index of one client's own pages, for an ACL that forbids sorted sets.

    The index is lost when its process exits, and no other client would ever remove its pages. So
    those pages get a TTL.
    """

    set_options = (b"NX", b"EX", b"3600")

    def __init__(self) -> None:
        self._costs: OrderedDict[bytes, int] = OrderedDict()
        self._stored_bytes = 0
        self._lock = threading.Lock()

    def stored_bytes(self) -> int:
        return self._stored_bytes

    def add(self, entries: Sequence[Entry]) -> ErrorReply | None:
        with self._lock:
            for key, cost in reversed(entries):
                self._stored_bytes += cost - self._costs.pop(key, 0)
                self._costs[key] = cost
        return None

    def renew(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            for key in reversed(keys):
                if key in self._costs:
                    self._costs.move_to_end(key)

    def oldest(self, wanted_bytes: int) -> list[Entry]:
        with self._lock:
            return eviction_batch(map(Entry._make, self._costs.items()), wanted_bytes)

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            self._stored_bytes -= sum(self._costs.pop(key, 0) for key in keys)


def eviction_batch(entries: Iterable[Entry], wanted_bytes: int) -> list[Entry]:
    """Return the entries to evict in one step: the shortest prefix of `entries` whose values use at
    least `wanted_bytes` of memory (or all of them, if they use less), but at most `_MAX_VICTIMS`
    entries.
    """
    chosen: list[Entry] = []
    for entry in entries:
        if wanted_bytes <= 0 or len(chosen) == _MAX_VICTIMS:
            break
        chosen.append(entry)
        wanted_bytes -= entry.cost_bytes
    return chosen
