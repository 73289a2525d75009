"""The messages between a node and its tiers' child processes.

Both sides are always of the same release, so these messages may change freely.
"""

from collections.abc import Sequence
from enum import Enum, auto
from math import inf
from typing import Any

from ascend_store.backend.driver import Lanes
from ascend_store.core.pages import KEY_BYTES, LayoutEntry, PageShape, Tier
from ascend_store.protocol.eviction_scores import EvictionScores
from ascend_store.protocol.slot_call import Records, SlotCall
from ascend_store.protocol.wire import FatalError, MemoryReady, Message
from ascend_store.storage.local_backend import FolderStatus


class TierOp(Enum):
    """The kinds of call that a node sends to a tier's child."""

    EXISTS = auto()
    PEEK = auto()
    """Check which pages the tier has, as `EXISTS` does, but without counting as a use in the tier's
    eviction order. A backend that has no such query counts it as a use all the same.
    """
    PUT = auto()
    GET = auto()
    REMOVE = auto()
    LIST = auto()
    """Add entries to the tier's list of the layouts in which one model's pages are stored, and read
    the merged list back. The call's `keys` is the key of that list, the *layout directory*.
    """
    SLOTS = auto()
    """Read or write the backend's table of the nodes that use it (the *roster*), as the call's
    `slot_call` specifies.
    """
    PROBE = auto()
    """Check that the tier can store data, by writing a test value and reading it back."""
    SCAN = auto()
    """List up to `count` of the pages that the disk holds, with each page's name, key and size."""


def max_calls(lanes: Lanes, op: TierOp) -> int:
    """Return how many calls of this kind a tier runs at once. Each kind has its own threads, so a
    call never waits for a call of another kind.
    """
    counts = {TierOp.GET: lanes.num_gets, TierOp.PUT: lanes.num_puts}
    return counts.get(op, 2 if op in (TierOp.EXISTS, TierOp.PEEK) else 1)


class StartTier(Message, kw_only=True):
    """The first message that a node sends to a tier's child process. The file descriptor of the
    node's shared memory is passed along with it.

    If `lend_bytes` is set, there is no descriptor, and the child contributes a segment of that size
    to the backend instead of serving calls.
    """

    tier: Tier
    settings: dict[str, Any]
    node_pid: int
    lanes: Lanes = Lanes()
    lend_bytes: int = 0


class TierCall(Message, kw_only=True):
    """The node's request that a tier's child process carry out one operation, usually on the pages
    in `keys`. Only those shards of each page whose size in `shape` is not 0 are affected.
    """

    op: TierOp
    keys: bytes = bytes(KEY_BYTES)
    shape: PageShape = PageShape(())
    offsets: Sequence[int] = ()
    saved_at: Sequence[float] = ()
    """For a `PUT`, the Unix time at which an engine saved each page. The tier stores it with the
    page.
    """
    saved_since: float = -inf
    """For a `GET`, the Unix time before which a page must not have been saved. An older page is not
    served, and its result is `EXPIRED`.
    """
    scores: EvictionScores | None = None
    """The eviction policy's scores for the pages in `keys`. They are sent only to the disk, which
    uses them to choose the pages that it evicts.
    """
    layout_entries: tuple[tuple[LayoutEntry, int], ...] = ()
    superseded: tuple[LayoutEntry, ...] = ()
    slot_call: SlotCall = SlotCall()
    after: str = ""
    count: int = 0
    """For a `SCAN`, how many pages to list. The list starts after the page whose name is
    `after`.
    """


class TierState(Message, kw_only=True):
    """The counters from `Backend.status()`, which a tier's child process sends to the node once it
    has connected, and again whenever they change.
    """

    figures: dict[str, int]
    folders: Sequence[FolderStatus] = ()
    """The state of each folder, if the tier is a disk with several."""


class TierReply(Message, kw_only=True):
    """The result of the `TierCall` with the same id."""

    results: bytes
    """One byte for each page of the call, which holds that page's `Result`. `WRONG_SIZE` stands for
    any stored value that is corrupt, whatever its size.
    """
    tainted: bool = False
    """Whether the backend's client library may still write into the node's memory for the pages
    whose result is not `OK`. If so, the node must not reuse that memory until the child process has
    exited.
    """
    layout_entries: tuple[tuple[LayoutEntry, int], ...] = ()
    records: Records | None = None
    refusal: str = ""
    """An error message. After a `PUT`, it explains why the tier was `FULL`, if the backend gave a
    reason. After a `PROBE` or a `SCAN`, it explains why that call failed.
    """
    saved_at: Sequence[float] = ()
    """After a `GET`, the Unix time at which an engine originally saved each page."""
    pages: Sequence[tuple[str, bytes, int]] = ()
    """After a `SCAN`, a tuple for each listed page: its name on the disk, its key, and its size in
    bytes.
    """


class DiskEvicted(Message, kw_only=True):
    """The keys of pages that the disk has evicted. Other backends do not report evictions."""

    keys: bytes


ToTier = StartTier | TierCall | MemoryReady
FromTier = TierState | TierReply | DiskEvicted | FatalError
