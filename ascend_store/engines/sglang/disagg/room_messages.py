"""What ranks say in a room. A message's `id` is its rank's ticket for one request."""

from typing import Annotated

import msgspec

from ascend_store.protocol.wire import Count, Message, Name

PROTOCOL = 2
"""One of the terms, so two releases that cannot work together say so."""
MAX_REASON_CHARS = 4000
DIGEST = "the digest of"
"""Terms that begin so count only if both servers have them, since one may still be hashing."""

Rank = Annotated[int, msgspec.Meta(ge=0, lt=1024)]
Key = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]


class Join(Message, tag="Join", kw_only=True):
    room: Name
    is_decode: bool
    rank: Rank
    size: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    """The server's attention TP size."""
    place: Name
    """The same for ranks that use one node."""
    terms: Annotated[dict[Name, Name], msgspec.Meta(max_length=1024)]
    """All that the two servers must have in common."""
    prompt: Name = ""
    """A digest, unless the servers may have different tokens for the same prompt."""
    has_old_kv: bool = False
    """Its cache may have KV of earlier weights."""
    is_hashing: bool = False
    """Its terms still lack the digests of its weights."""
    epoch: int = 0
    """None of the KV that it has for this request is from before this invalidation."""


class Ready(Message, tag="Ready", kw_only=True):
    """A decode rank has set blocks aside."""

    num_cached_tokens: Count
    counts: list[Count]
    """Of blocks, in each group."""


class Met(Message, tag="Met", kw_only=True):
    """From the room, once every rank has joined and those of the decode server are ready."""

    places: Annotated[list[Name], msgspec.Meta(min_length=1)]
    """Of the other server's ranks."""
    ready: Ready
    has_old_kv: bool = False
    """Any of them."""
    is_hashing: bool = False
    """Any rank of either server, so that their weights have not been compared in full."""
    epoch: int = 0
    """The least among the other server's ranks."""


class Sent(Message, tag="Sent", kw_only=True):
    """Some blocks of one group lie in the pool, where these readers can get them."""

    writer: Rank
    readers: list[Rank]
    key: Key
    group: Count
    first: Count
    count: Annotated[int, msgspec.Meta(ge=1, le=1 << 32)]


class Received(Message, tag="Received", kw_only=True):
    writer: Rank
    reader: Rank
    key: Key


class Leave(Message, tag="Leave", kw_only=True):
    """A rank is done. With a reason it has failed, and the room says the same to all others."""

    reason: Annotated[str, msgspec.Meta(max_length=MAX_REASON_CHARS)] = ""


class Ping(Message, tag="Ping", kw_only=True):
    """From a rank that is in any room. It is sent back."""


Request = Join | Ready | Sent | Received | Leave | Ping
Reply = Met | Sent | Received | Leave | Ping


def server_name(is_decode: bool) -> str:
    return "the decode server" if is_decode else "the prefill server"
