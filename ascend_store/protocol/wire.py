"""The messages between an engine and its node: MessagePack, each behind a 4-byte length.

Engines and nodes are upgraded apart. A new `Reason`, or a last, optional field that the other side
may ignore, needs no new version. A new message goes only to a side that has said that it takes it.
`Hello` and `Refused` keep their meaning in every version, so that a mismatch can be told as one.
"""

# msgspec copies an empty default for each message, and ruff cannot see that these are its structs.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

import msgspec

from ascend_store.core.lookup import Count as Count
from ascend_store.core.lookup import LookupRequest as LookupRequest
from ascend_store.core.lookup import LookupResult as LookupResult
from ascend_store.core.lookup import Message as Message
from ascend_store.core.lookup import Name as Name
from ascend_store.core.lookup import Positive as Positive
from ascend_store.core.lookup import Seconds as Seconds
from ascend_store.core.namespace_info import NamespaceInfo
from ascend_store.core.pages import (
    DEFAULT_TENANT,
    KEY_BYTES,
    LayoutEntry,
    PageRun,
    Tier,
)
from ascend_store.core.reasons import Mode, Reason
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.protocol.hints import HintMessage
from ascend_store.protocol.request_stats import DroppedSave, RequestStats
from ascend_store.protocol.slot_call import SlotCall

PROTOCOL = 3
MAX_MESSAGE_BYTES = 16 << 20
MAX_KEYS = 1 << 18
"""In one lookup or read. At blocks of 16 that is four million tokens."""
MAX_WRITE_KEYS = 256
"""Writes are placed one by one, and no lookup should wait long behind them."""
MAX_SHARDS = 4096
MAX_LAYOUT_BYTES = 64 << 10
MAX_FIELDS = 512
SKIP = -1
"""The offset that a write gets for shards that are stored already, or are being written."""

Lookup = LookupRequest  # TEMPORARY
Found = LookupResult  # TEMPORARY


class Hello(Message, tag="Hello", kw_only=True):
    protocol: int = PROTOCOL
    maps_memory: bool = False
    """If so, the `Welcome` brings the memory's descriptor, and `MemoryReady` notices follow."""


class EngineInfo(Message, tag="Describe", kw_only=True):
    """Who this engine is, for `status`. Not answered."""

    model: Name
    role: Name
    namespace: Name
    fields: Annotated[dict[Name, Name], msgspec.Meta(max_length=MAX_FIELDS)]
    engine: Name = ""
    """What the operator calls it."""
    tenant: Name = DEFAULT_TENANT
    profile: NamespaceInfo | None = None
    follows_removals: bool = False
    """If so, it is sent `PagesRemoved` notices of this namespace's pages."""

    @property
    def names(self) -> tuple[str, ...]:
        """The engine's own name and all of its served names. A switch may give any of them."""
        return (self.engine, self.model, *(self.profile.models if self.profile else ()))


class ReadLeaseRequest(Message, tag="Read", kw_only=True):
    runs: Annotated[list[PageRun], msgspec.Meta(min_length=1, max_length=1 << 16)]
    every_page: bool = False
    """If not, the answer comes as soon as some leading pages can be lent."""
    wait_s: Seconds = 0.0
    """For the next page to come, or for room."""


class WriteLeaseRequest(Message, tag="Write", kw_only=True):
    pages: PageRun
    shards: Annotated[list[Count], msgspec.Meta(min_length=1, max_length=MAX_SHARDS)]
    wait_s: Seconds = 0.0
    """For pages to reach the lower tiers before they are replaced."""


class EndLease(Message, tag="End", kw_only=True):
    """Ends the lease of this id, if there is one. Not answered."""

    commit: bool = False


class StatsReport(Message, tag="Report", kw_only=True):
    """Not answered."""

    counts: dict[Name, Count]
    visits: list[RequestStats] = []
    """The requests whose hits and misses are in `counts`."""
    losses: list[DroppedSave] = []


class HintUpdate(Message, tag="Hinted", kw_only=True):
    """Not answered."""

    notice: HintMessage


class CreateHold(Message, tag="Promise", kw_only=True):
    """See `PoolIndex.promise`. Only to a node that `takes_promises`. Not answered."""

    name: Name
    runs: Annotated[list[PageRun], msgspec.Meta(min_length=1, max_length=1 << 12)]
    seconds: Seconds
    travels: bool = True


class RenewHold(Message, tag="Renew", kw_only=True):
    """Gives the promises of this name so many seconds from now, if they have not ended.

    Only to a node that `takes_renewals`. Not answered.
    """

    name: Name
    seconds: Seconds


class ReleaseHold(Message, tag="Release", kw_only=True):
    """See `PoolIndex.release`. Not answered."""

    name: Name


class DirectRankStatus(Message, tag="Rank", kw_only=True):
    """How a rank that moves its pages itself is, whenever that changes. Not answered."""

    engine: Name
    name: Name
    """The backend's."""
    state: Literal["connecting", "up", "down"]
    error: Name = ""
    staging_bytes: Count = 0
    leased_bytes: Count = 0
    retired_bytes: Count = 0
    backlog_bytes: Count = 0
    lent_bytes: Count = 0
    get_bytes_per_s: Positive | None = None
    put_error: Name = ""
    takes_slot_calls: bool = False


class ProxyReply(Message, tag="Listed", kw_only=True):
    """A direct-transfer rank's reply to a `ProxyRequest`."""

    listings: tuple[tuple[LayoutEntry, int], ...] = ()
    error: Name = ""
    records: dict[int, bytes] = {}


class StatusRequest(Message, tag="Status"):
    pass


class Welcome(Message, tag="Welcome", kw_only=True):
    capacity_bytes: int
    embedded: bool
    tiers: dict[Tier, str] = {}
    """The names of those below the memory."""
    direct_only: bool = False
    """The backend is bound to the device, so the node cannot move pages to it."""
    takes_promises: bool = False
    takes_renewals: bool = False


class Refused(Message, tag="Refused", kw_only=True):
    """The node's last word to this client."""

    error: str


class MemoryReady(Message, tag="Ready", kw_only=True):
    """The node has touched its memory up to here, so workers may map it."""

    size_bytes: int


class LeaseGrant(Message, tag="Grant", kw_only=True):
    """Offsets, as int64, of the leading pages. Or no lease, and why."""

    offsets: bytes = b""
    trouble: Reason | None = None


class InProgress(Message, tag="Working"):
    """The answer will take a while, so do not block for it. Repeated as a sign of life."""


class ProxyLayoutExchange(Message, tag="Exchange", kw_only=True):
    """The node asks a `DirectRankStatus` to exchange these with a directory in the backend."""

    directory: bytes
    listings: tuple[tuple[LayoutEntry, int], ...]
    superseded: tuple[LayoutEntry, ...] = ()


class ProxySlotCall(Message, tag="Slots", kw_only=True):
    """Asks a rank that `takes_slot_calls` to run a call on the roster in the backend."""

    call: SlotCall


class ProxyProbe(Message, tag="Probe"):
    """The node asks a `DirectRankStatus` to send a test value to the backend and back."""


class TtlUpdate(Message, tag="Ages", kw_only=True):
    """To a `DirectRankStatus`, at first and whenever they change."""

    max_age_s: dict[str, float]
    """By namespace. The empty name stands for all others."""
    valid_since: dict[str, float] = {}
    """By namespace, the Unix time before which the backend's pages may have been invalidated."""


class PagesRemoved(Message, tag="Removed", kw_only=True):
    """Pages that have left the node: its memory, and its disk if it has one."""

    keys: bytes
    everything: bool = False
    """Or so many that the node has lost track."""


class HoldDelivered(Message, tag="Delivered", kw_only=True):
    """See `News.delivered`."""

    name: str
    trouble: Reason | None = None


class ControlUpdate(Message, tag="Orders", kw_only=True):
    """What a `Found` would say, for an engine that asks nothing. Sent when it may have changed."""

    namespace: str
    epoch: int
    mode: Mode


class StatusReply(Message, tag="State", kw_only=True):
    status: dict[str, Any]


class FatalError(Message, tag="Broken", kw_only=True):
    """The last word of one of a node's children."""

    error: str


Request = (
    Hello
    | EngineInfo
    | LookupRequest
    | ReadLeaseRequest
    | WriteLeaseRequest
    | EndLease
    | StatsReport
    | HintUpdate
    | CreateHold
    | RenewHold
    | ReleaseHold
    | DirectRankStatus
    | ProxyReply
    | StatusRequest
)
Reply = (
    Welcome
    | Refused
    | MemoryReady
    | LookupResult
    | LeaseGrant
    | InProgress
    | ProxyLayoutExchange
    | ProxySlotCall
    | ProxyProbe
    | TtlUpdate
    | PagesRemoved
    | HoldDelivered
    | ControlUpdate
    | StatusReply
)
ProxyRequest = ProxyLayoutExchange | ProxySlotCall | ProxyProbe
"""What a node whose own client can move no data asks a rank to do in the backend."""


class ProtocolError(Exception):
    """The peer sent something that it should not have."""


def count_keys(packed: bytes, limit: int) -> int:
    if len(packed) % KEY_BYTES:
        raise ProtocolError(f"{len(packed)} bytes of keys, which are {KEY_BYTES} bytes each")
    if len(packed) > limit * KEY_BYTES:
        raise ProtocolError(f"{len(packed) // KEY_BYTES} keys; the limit is {limit}")
    return len(packed) // KEY_BYTES


def check_listing(lookup: LookupRequest) -> None:
    layout, num_shards, terms = lookup.listing
    count_keys(lookup.directory, 1)
    needed = (lookup.has_prefix, bool(lookup.checkpoints))
    sound = all(least <= n <= MAX_SHARDS for least, n in zip(needed, num_shards, strict=True))
    if not sound or len(layout) + sum(map(len, terms)) > MAX_LAYOUT_BYTES:
        raise ProtocolError("a malformed layout")


def check(request: ReadLeaseRequest | WriteLeaseRequest | CreateHold) -> None:
    """What the decoder cannot. Sizes become raw addresses in the node's children."""
    runs = [request.pages] if isinstance(request, WriteLeaseRequest) else request.runs
    if len({pages.origin.is_in_transit for pages in runs}) > 1:
        raise ProtocolError("pages in transit together with others")
    for pages in runs:
        count_keys(pages.parent, 1)
        if not count_keys(
            pages.keys, MAX_WRITE_KEYS if isinstance(request, WriteLeaseRequest) else MAX_KEYS
        ):
            raise ProtocolError("a lease on no pages")
        sizes = [size for size in pages.shape.sizes if size]
        sound = sizes and min(sizes) >= HEADER_BYTES and sum(sizes) < 1 << 48
        if (
            not sound
            or len(pages.shape.sizes) > MAX_SHARDS
            or len(pages.shape.layout) > MAX_LAYOUT_BYTES
        ):
            raise ProtocolError("a malformed shape")
        origin = pages.origin
        salts = {len(origin.salt), len(origin.parent_salt)}
        if max(len(origin.namespace), len(origin.tenant)) > 1024 or salts - {0, KEY_BYTES}:
            raise ProtocolError("a malformed origin")
    for shard in request.shards if isinstance(request, WriteLeaseRequest) else ():
        if not any(pages.shape.sizes[shard : shard + 1]):
            raise ProtocolError(f"shard {shard} of {len(pages.shape.sizes)}")
