"""Each primary's memory usage and limit, and how much of that memory the pool may use."""

from typing import NamedTuple

from ascend_store_redis.connections import Connections, command
from ascend_store_redis.url import Address

DEFAULT_BYTES = 1 << 30
"""The pool's budget on a server with no known limit.

It is a small constant rather than a share of the host's memory, because a server in a container
reports its host's memory and not the container's limit.
"""
_AMPLE_HEADROOM_BYTES = 256 << 20
RESERVE_BYTES = 8 << 20
"""The free memory that a Redis server needs for the pool's small writes: its records and its LRU
index.

On a small server, a sixteenth of `maxmemory` is used instead.
"""


class ServerMemory(NamedTuple):
    """One primary's memory. A size is 0 if the server omits it, or if the ACL forbids INFO."""

    address: Address
    key_share: float
    """The fraction of all keys that this primary holds."""
    used_bytes: int
    max_bytes: int
    host_bytes: int

    @property
    def shortfall_bytes(self) -> int:
        """The bytes that must be freed before even a small write is safe."""
        if not self.max_bytes:
            return 0
        reserve_bytes = min(self.max_bytes // 16, RESERVE_BYTES)
        return max(0, self.used_bytes + reserve_bytes - self.max_bytes)

    def budget_bytes(self, stored_bytes: int, incoming_bytes: int, inherited_bytes: int) -> int:
        """Return the limit that this server's memory puts on the size of the whole pool. The pool
        now stores `stored_bytes`, and is about to write `incoming_bytes`, all of which are assumed
        to go to this server.

        The pool takes three quarters of the memory that other keys leave, or half of it on a small
        server. The rest is for other applications to grow into, for the server's own buffers, and
        for the writes that other clients have in flight.

        On a server with no limit, the budget is at least `inherited_bytes`, the size of the pages
        that a scan found missing from the LRU index. So after an upgrade from a release that kept
        no index, old pages are evicted only to make room for new ones.
        """
        if not self.max_bytes:
            default_bytes = min(DEFAULT_BYTES, self.host_bytes // 4 or DEFAULT_BYTES)
            return max(int(default_bytes / self.key_share), inherited_bytes)
        others_bytes = max(0.0, self.used_bytes - stored_bytes * self.key_share)
        room_bytes = max(0.0, self.max_bytes - others_bytes - incoming_bytes)
        headroom_bytes = max(room_bytes / 4, min(room_bytes / 2, _AMPLE_HEADROOM_BYTES))
        return int((room_bytes - headroom_bytes) / self.key_share)


class MemoryReader:
    """Reads the primaries' memory with INFO, which managed services allow, unlike CONFIG."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        primaries = list(connections.primaries)
        (reply,) = connections.run_on(primaries[:1], command(b"INFO", b"cluster"))
        self._is_allowed = isinstance(reply, bytes)
        if len(primaries) == 1 and _info_field(reply, b"cluster_enabled"):
            connections.learn_slots(primaries)  # a non-cluster URL named a member of a cluster

    def read(self) -> list[ServerMemory]:
        primaries = self._connections.primaries
        replies = [None] * len(primaries)
        if self._is_allowed:
            replies = self._connections.run_on(list(primaries), command(b"INFO", b"memory"))
        return [
            ServerMemory(
                address,
                key_share,
                used_bytes=_info_field(reply, b"used_memory")
                - _info_field(reply, b"mem_not_counted_for_evict"),
                max_bytes=_info_field(reply, b"maxmemory"),
                host_bytes=_info_field(reply, b"total_system_memory"),
            )
            for (address, key_share), reply in zip(primaries.items(), replies, strict=True)
        ]


def _info_field(info: object, name: bytes) -> int:
    if not isinstance(info, bytes):
        return 0
    text = info.partition(b"\n%b:" % name)[2].partition(b"\r")[0]
    return int(text) if text.isdigit() else 0
