"""The messages between a node and its tiers' child processes.

Both sides are always of the same release, so these messages may change freely.
"""

from collections.abc import Sequence
from enum import Enum, auto
from math import inf
from typing import Any

from ascend_store.core.pages import KEY_BYTES, LayoutEntry, PageShape, Tier
from ascend_store.protocol.eviction_scores import EvictionScores
from ascend_store.protocol.slot_call import Records, SlotCall
from ascend_store.protocol.wire import FatalError, MemoryReady, Message


class TierOp(Enum):
    """The kinds of call that a node sends to a tier's child."""

    EXISTS = auto()
    PEEK = auto()
    """Like `EXISTS`, but it does not refresh the pages' eviction order if the store allows that."""
    PUT = auto()
    GET = auto()
    REMOVE = auto()
    LIST = auto()
    """Merge entries into the layout directory whose key is given, and read the directory back."""
    SLOTS = auto()
    """Run a call on the table that holds the roster."""
    PROBE = auto()
    """Write a test value and read it back."""
    SCAN = auto()
    """List some pages of a `LocalBackend`."""


LANES = dict.fromkeys(TierOp, 1) | {TierOp.EXISTS: 2, TierOp.PEEK: 2, TierOp.PUT: 2, TierOp.GET: 4}
"""How many calls of each kind run at once. A call never waits for a call of another kind."""


class StartTier(Message, kw_only=True):
    """The node's first message. It carries the descriptor of the node's memory.

    If `lend_bytes` is set, there is no descriptor, and the child contributes a segment of that size
    to the backend instead of serving calls.
    """

    tier: Tier
    settings: dict[str, Any]
    node_pid: int
    lend_bytes: int = 0


class TierCall(Message, kw_only=True):
    """An operation on some pages. It covers the shards that have a size in `shape`."""

    op: TierOp
    keys: bytes = bytes(KEY_BYTES)
    shape: PageShape = PageShape(())
    offsets: Sequence[int] = ()
    saved_at: Sequence[float] = ()
    """For a put: when each page was saved, in Unix seconds."""
    saved_since: float = -inf
    """For a get: a page that was saved before this time has expired."""
    scores: EvictionScores | None = None
    """The pages' eviction scores, for a `LocalBackend`."""
    layout_entries: tuple[tuple[LayoutEntry, int], ...] = ()
    superseded: tuple[LayoutEntry, ...] = ()
    slot_call: SlotCall = SlotCall()
    after: str = ""
    count: int = 0
    """For a scan: how many pages to list, starting after the page named `after`."""


class TierState(Message, kw_only=True):
    """The child sends this once it is connected, and whenever its backend's status changes."""

    figures: dict[str, int]


class TierReply(Message, kw_only=True):
    """The result of the `TierCall` with the same id."""

    results: bytes
    """A `Result` for each page. `WRONG_SIZE` stands for any value that is not intact."""
    tainted: bool = False
    """Whether the library may still write to the memory of the pages that are not `OK`."""
    layout_entries: tuple[tuple[LayoutEntry, int], ...] = ()
    records: Records | None = None
    refusal: str = ""
    """Why a put found the store `FULL`, if the client knows, or why a probe or scan failed."""
    saved_at: Sequence[float] = ()
    """For a get: when each page was saved."""
    pages: Sequence[tuple[str, bytes, int]] = ()
    """For a scan: each page's name, key and size."""


class DiskEvicted(Message, kw_only=True):
    """The keys of pages that the disk has evicted. Other backends do not report evictions."""

    keys: bytes


ToTier = StartTier | TierCall | MemoryReady
FromTier = TierState | TierReply | DiskEvicted | FatalError
