"""The messages between a rank and the room server.

A message's `id` identifies one rank's session for one request. A successful transfer is:

    prefill rank               room               decode rank
         Join        ->                   <-         Join
                                          <-         Ready
                     <-       Paired      ->
         Sent        ->     (forwarded)   ->                      once for each chunk
                     <-     (forwarded)   <-         Received     once for each chunk
         Leave       ->                   <-         Leave
"""

from typing import Annotated

import msgspec

from ascend_store.protocol.wire import Count, Message, Name

PROTOCOL = 2
"""The version of the messages between ranks and the room server.

The ranks of a transfer compare it like their other `compat_fields`, so a mismatch gives a clear
error.
"""
MAX_REASON_CHARS = 4000
DIGEST_PREFIX = "the digest of"
"""The start of the name of each compatibility field that holds a digest of files or weights.

A prefill and a decode server compare such a field only if both have it, because one of them may
still be hashing.
"""

Rank = Annotated[int, msgspec.Meta(ge=0, lt=1024)]
Key = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
CompatFields = Annotated[dict[Name, Name], msgspec.Meta(max_length=1024)]


class Join(Message, tag="Join", kw_only=True):
    """A rank's request to enter a room, which is the rendezvous of the prefill and decode ranks of
    one request.
    """

    room: Name
    is_decode: bool
    rank: Rank
    size: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    """The server's attention TP size."""
    location_id: Name = msgspec.field(name="place")
    """Identifies the rank's node. It is equal for ranks that use the same node."""
    compat_fields: CompatFields = msgspec.field(name="terms")
    """The compatibility fields: everything that must be equal on the two servers."""
    prompt: Name = ""
    """A digest of the prompt's tokens, to check that both servers mean the same prompt.

    It is empty if their tokens may legitimately differ, as in a prompt with media.
    """
    has_old_kv: bool = False
    """Whether the rank's cache may hold KV that earlier weights computed."""
    is_hashing: bool = False
    """Whether `compat_fields` still lacks the digests of the weights."""
    epoch: int = 0
    """The pool's latest epoch that is known to have begun before this rank computed any KV of the
    request. The KV is therefore valid in that epoch.
    """


class Ready(Message, tag="Ready", kw_only=True):
    """A decode rank has allocated the blocks that will receive the request's KV."""

    num_cached_tokens: Count
    counts: list[Count]
    """The number of blocks that the rank expects in each buffer group."""


class Paired(Message, tag="Met", kw_only=True):
    """The room's notice that all ranks have joined, and that all decode ranks are ready."""

    location_ids: Annotated[list[Name], msgspec.Meta(min_length=1)] = msgspec.field(name="places")
    """The `location_id` of each rank of the other server."""
    ready: Ready
    has_old_kv: bool = False
    """Whether any rank of the other server may hold KV that earlier weights computed."""
    is_hashing: bool = False
    """Whether any rank of either server is still hashing, so not all digests were compared."""
    epoch: int = 0
    """The lowest `Join.epoch` among the other server's ranks."""


class Sent(Message, tag="Sent", kw_only=True):
    """A prefill rank has put a chunk into the pool, for the decode ranks in `readers`.

    The chunk has `count` of the request's blocks in one buffer group, starting at index `first`.
    """

    writer: Rank
    readers: list[Rank]
    key: Key
    group: Count
    first: Count
    count: Annotated[int, msgspec.Meta(ge=1, le=1 << 32)]


class Received(Message, tag="Received", kw_only=True):
    """A decode rank's acknowledgement that it has read a chunk of KV. The prefill rank that wrote
    the chunk releases it once all the decode ranks that need it have acknowledged it.
    """

    writer: Rank
    reader: Rank
    key: Key


class Leave(Message, tag="Leave", kw_only=True):
    """A rank's notice that it leaves a request's room. A non-empty `reason` means that the transfer
    has failed, and the room server forwards that failure to all ranks in the room.
    """

    reason: Annotated[str, msgspec.Meta(max_length=MAX_REASON_CHARS)] = ""


class Ping(Message, tag="Ping", kw_only=True):
    """A heartbeat from a rank that is in at least one room. The room server echoes it."""


Request = Join | Ready | Sent | Received | Leave | Ping
Reply = Paired | Sent | Received | Leave | Ping


def server_name(is_decode: bool) -> str:
    return "the decode server" if is_decode else "the prefill server"
