"""Remembers why pages were lost, to distinguish such a miss from a page that was never stored."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import PageOwner, PageRun, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.index import Keys, column, unpack
from ascend_store.node.plugins import NodeObserver
from ascend_store.node.tag_table import TagTable

REASONS = (Reason.NOT_STORED, *(each for each in Reason if each is not Reason.NOT_STORED))
"""All reasons, in the order of the integer codes that `EvictionReasonTable.of` returns. Code 0 is
`NOT_STORED`, which means that no loss is recorded.
"""
_CODES = {reason: code for code, reason in enumerate(REASONS)}
_VAGUE_CODES = [_CODES[Reason.NOT_STORED], _CODES[Reason.EVICTED]]
"""The codes of `NOT_STORED` and `EVICTED`. If the table has one of these for a page, a later and
more specific reason for the page's loss may overwrite it.
"""
NUM_EVICTION_REASONS = 1 << 22


class EvictionReasonTable:
    """A lossy table of why and when each page was lost. New entries displace old ones."""

    def __init__(self, size: int = NUM_EVICTION_REASONS) -> None:
        self._tags = TagTable(size, tag_mask=0xFFFF_FFFF, dtype=np.uint32)
        self._codes: NDArray[np.uint8] = column(size, np.uint8)
        self._times: NDArray[np.uint32] = column(size, np.uint32)

    def note(self, keys: Keys, reason: Reason, now: float) -> None:
        """Record that the pages with these keys were lost for `reason` at Unix time `now`. Passing
        `NOT_STORED` erases the reason that was recorded for them.
        """
        slots, tags = self._tags.locate(keys)
        self._tags.entries[slots] = tags
        self._codes[slots], self._times[slots] = _CODES[reason], now

    def of(self, keys: Keys) -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
        """Return the reason for each page's latest loss, as an index into `REASONS`, and its time.

        Both are 0 for a page that is not in the table.
        """
        slots, tags = self._tags.locate(keys)
        is_known = self._tags.entries.take(slots) == tags
        return self._codes.take(slots) * is_known, self._times.take(slots) * is_known


class MissingPageTracker(NodeObserver):
    """Records in `table` why each page went missing, for the classifier to read at a later miss."""

    def __init__(self, clock: Callable[[], float], table_size: int = NUM_EVICTION_REASONS) -> None:
        """Create a tracker with an empty table. `clock` returns Unix seconds."""
        self._table_size = table_size
        self.table = EvictionReasonTable(table_size)
        self._clock = clock
        self._unwritten: dict[Tier, EvictionReasonTable] = {}
        """For each lower tier, a table of the pages that the node did not write to it, and why.
        If such a page is later evicted from memory, its miss gets that reason. A tier's table is
        created for the first such page.
        """

    def on_pages_missing(self, keys: Keys, reason: Reason) -> None:
        self.table.note(keys, reason, self._clock())

    def on_pages_removed(
        self, tier: Tier, keys: bytes, reason: Reason, owner: PageOwner | None = None
    ) -> None:
        if tier is Tier.MEMORY:
            # The eviction would have lost nothing if the lower tier had taken the page.
            for unwritten in self._unwritten.values():
                codes, _ = unwritten.of(removed := unpack(keys))
                for code in set(codes.tolist()) - {_CODES[Reason.NOT_STORED]}:
                    self._note_unless_explained(removed[codes == code], REASONS[code])
        elif reason is Reason.EVICTED:
            self._note_unless_explained(unpack(keys), reason)

    def on_write_back_ended(self, tier: Tier, pages: PageRun, loss: Reason | None) -> None:
        unwritten = self._unwritten.get(tier)
        if loss is not None:
            keys = unpack(pages.keys)
            self._note_unless_explained(keys, loss)
            if unwritten is None:
                unwritten = self._unwritten[tier] = EvictionReasonTable(self._table_size)
            unwritten.note(keys, loss, 0)
        elif unwritten is not None:
            unwritten.note(_listed_in(unwritten, pages.keys), Reason.NOT_STORED, 0)

    def explain_missing_page(self, key: bytes) -> Reason:
        """Return the recorded reason for the loss of a page, or `NOT_STORED` if there is none."""
        codes, _ = self.table.of(unpack(key))
        return REASONS[int(codes[0])]

    def _note_unless_explained(self, keys: Keys, reason: Reason) -> None:
        """Record `reason` for the loss of these pages, except for pages that already have a
        specific reason. For example, a page that had expired is still reported as expired after the
        disk evicts it.
        """
        if len(keys):
            codes, _ = self.table.of(keys)
            self.on_pages_missing(keys[np.isin(codes, _VAGUE_CODES)], reason)


def _listed_in(table: EvictionReasonTable, packed_keys: bytes) -> Keys:
    """Return those of the keys for which the table has a reason."""
    keys = unpack(packed_keys)
    codes, _ = table.of(keys)
    return keys.compress(codes != 0, axis=0)
