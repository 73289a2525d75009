"""Between a node and its children, which are always of the same release."""

from collections.abc import Sequence
from enum import Enum, auto
from math import inf
from typing import Any

from ascend_store.core.pages import KEY_BYTES, LayoutEntry, PageShape, Tier
from ascend_store.protocol.eviction_scores import EvictionScores
from ascend_store.protocol.slot_call import Records, SlotCall
from ascend_store.protocol.wire import FatalError, MemoryReady, Message


class TierOp(Enum):
    EXISTS = auto()
    PEEK = auto()
    """As `EXISTS`, and no use of the pages, where the store allows that."""
    PUT = auto()
    GET = auto()
    REMOVE = auto()
    LIST = auto()
    """Exchange listings with the directory whose key is given."""
    SLOTS = auto()
    """Run a call on the table that holds the roster."""
    PROBE = auto()
    """Send a test value there and back."""
    SCAN = auto()
    """Give some of the disk's pages."""


LANES = dict.fromkeys(TierOp, 1) | {TierOp.EXISTS: 2, TierOp.PEEK: 2, TierOp.PUT: 2, TierOp.GET: 4}
"""How many calls of each kind run at once. None waits behind another kind."""


class StartTier(Message, kw_only=True):
    """It brings the memory's descriptor, unless the child is to lend memory of its own."""

    tier: Tier
    settings: dict[str, Any]
    node_pid: int
    lend_bytes: int = 0


class TierCall(Message, kw_only=True):
    """About those shards of some pages that have a size in `shape`."""

    op: TierOp
    keys: bytes = bytes(KEY_BYTES)
    shape: PageShape = PageShape(())
    offsets: Sequence[int] = ()
    saved_at: Sequence[float] = ()
    """For a put, each page's time in Unix seconds."""
    saved_since: float = -inf
    """For a get. An older page has expired."""
    outlook: EvictionScores | None = None
    """For the disk to evict by."""
    listings: tuple[tuple[LayoutEntry, int], ...] = ()
    superseded: tuple[LayoutEntry, ...] = ()
    slot_call: SlotCall = SlotCall()
    after: str = ""
    count: int = 0
    """For a scan: so many pages, after the one of that name."""


class TierState(Message, kw_only=True):
    """The child's first word once it is connected, and again whenever the figures change."""

    figures: dict[str, int]


class TierReply(Message, kw_only=True):
    results: bytes
    """A `Result` for each page. `WRONG_SIZE` stands for any value that is not intact."""
    tainted: bool = False
    """The library might yet write to the pages that are not `OK`."""
    listings: tuple[tuple[LayoutEntry, int], ...] = ()
    records: Records | None = None
    refusal: str = ""
    """Why a put found the store `FULL`, if its client can tell, or why a probe or scan failed."""
    saved_at: Sequence[float] = ()
    """Of each page of a get."""
    pages: Sequence[tuple[str, bytes, int]] = ()
    """Of a scan: each one's name, key and size."""


class DiskEvicted(Message, kw_only=True):
    """From the disk. No backend tells."""

    keys: bytes


ToTier = StartTier | TierCall | MemoryReady
FromTier = TierState | TierReply | DiskEvicted | FatalError
