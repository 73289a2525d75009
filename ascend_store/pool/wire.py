"""The messages between an engine and its node: MessagePack, each behind a 4-byte length.

Engines and nodes are upgraded apart. A new optional field needs no new version. `Hello` and
`Refused` must keep their meaning in every version, so that a mismatch can be told as one.
"""

from typing import Annotated, Any

import msgspec

PROTOCOL = 1
MAX_MESSAGE_BYTES = 16 << 20
MAX_KEYS = 1 << 18
"""In one lookup or read. At blocks of 16 that is four million tokens."""
MAX_WRITE_KEYS = 256
"""Writes are placed one by one, and no lookup should wait long behind them."""
MAX_SHARDS = 4096
MAX_FIELDS = 512
SKIP = -1
"""In a `Grant` for a write: this shard is stored already, or another rank is writing it."""

Name = Annotated[str, msgspec.Meta(max_length=1024)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]


class Message(msgspec.Struct, tag=True):
    id: int = 0
    """Chosen by the client, and repeated in the answer. A read or write names its lease by it."""


class Hello(Message, kw_only=True):
    protocol: int = PROTOCOL
    maps_memory: bool = False
    """If so, the `Welcome` brings the memory's descriptor, and `Ready` notices follow."""


class Describe(Message, kw_only=True):
    """Who this engine is, for `status`. Not answered."""

    model: Name
    role: Name
    namespace: Name
    fields: Annotated[dict[Name, Name], msgspec.Meta(max_length=MAX_FIELDS)]


class Lookup(Message, kw_only=True):
    prefix: bytes
    per_page: Positive
    """Every so-manyth key of `prefix` is a whole page's. Those between are short pages'."""
    checkpoints: bytes


class Read(Message, kw_only=True):
    keys: bytes


class Write(Message, kw_only=True):
    keys: bytes
    parent: bytes
    page_bytes: Positive
    shard: Count
    num_shards: Annotated[int, msgspec.Meta(ge=1, le=MAX_SHARDS)]


class End(Message, kw_only=True):
    """Ends the lease of this id, if there is one. Not answered."""

    commit: bool = False


class Report(Message, kw_only=True):
    """Not answered."""

    counts: dict[Name, Count]


class Status(Message):
    pass


class Welcome(Message, kw_only=True):
    capacity_bytes: int
    embedded: bool


class Refused(Message, kw_only=True):
    """The node's last word to this client."""

    error: str


class Ready(Message, kw_only=True):
    """The node has touched its memory up to here, so workers may map it."""

    size_bytes: int


class Found(Message, kw_only=True):
    prefix: bytes
    checkpoints: bytes
    num_seen: int


class Grant(Message, kw_only=True):
    """Offsets and sizes, as int64, for the leading keys. None at all means no lease."""

    offsets: bytes = b""
    sizes: bytes = b""


class State(Message, kw_only=True):
    status: dict[str, Any]


Request = Hello | Describe | Lookup | Read | Write | End | Report | Status
Reply = Welcome | Refused | Ready | Found | Grant | State


class ProtocolError(Exception):
    """The peer sent something that it should not have."""
