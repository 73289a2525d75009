"""A short memory of how pages were lost, to tell that from never having been stored."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import PageOwner, PageRun, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.index import Keys, column, unpack
from ascend_store.node.plugins import NodeObserver

REASONS = (Reason.NOT_STORED, *(each for each in Reason if each is not Reason.NOT_STORED))
"""By the number that `EvictionReasonTable.of` gives."""
_CODES = {reason: code for code, reason in enumerate(REASONS)}
_VAGUE_CODES = [_CODES[Reason.NOT_STORED], _CODES[Reason.EVICTED]]
_ENTRY = np.dtype([("tag", np.uint32), ("at", np.uint32), ("code", np.uint8)])


class EvictionReasonTable:
    """Each loss takes a place in a fixed table, over whatever was there."""

    def __init__(self, size: int = 1 << 22) -> None:
        self._table = column(size, _ENTRY)

    def note(self, keys: Keys, reason: Reason, now: float) -> None:
        """`now` is in Unix seconds. `NOT_STORED` forgets."""
        entries = np.empty(len(keys), _ENTRY)
        entries["tag"], entries["at"], entries["code"] = keys[:, 1], now, _CODES[reason]
        self._table[self._slots(keys)] = entries

    def of(self, keys: Keys) -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
        """Each page's last loss, as a place in `REASONS`, and its time."""
        entries = self._table[self._slots(keys)]
        is_known = entries["tag"] == keys[:, 1].astype(np.uint32)
        return entries["code"] * is_known, entries["at"] * is_known

    def _slots(self, keys: Keys) -> NDArray[np.int64]:
        return keys[:, 0].view(np.int64) & (len(self._table) - 1)


class MissingPageTracker(NodeObserver):
    """Records in `table` why each page went missing, for the classifier to read at a later miss."""

    def __init__(self, clock: Callable[[], float]) -> None:
        """`clock` returns Unix seconds."""
        self.table = EvictionReasonTable()
        self._clock = clock
        self._unwritten: dict[Tier, EvictionReasonTable] = {}
        """The pages that each lower tier did not take. A tier has no table until there is one."""

    def on_pages_missing(self, keys: Keys, reason: Reason) -> None:
        self.table.note(keys, reason, self._clock())

    def on_pages_removed(
        self, tier: Tier, keys: bytes, reason: Reason, origin: PageOwner | None = None
    ) -> None:
        if tier is Tier.MEMORY:
            # The eviction would have lost nothing if the lower tier had taken the page.
            for unwritten in self._unwritten.values():
                self._note_unless_explained(_listed_in(unwritten, keys), Reason.SAVE_SHED)
        elif reason is Reason.EVICTED:
            self._note_unless_explained(unpack(keys), reason)

    def on_write_back_ended(self, tier: Tier, pages: PageRun, is_stored: bool) -> None:
        unwritten = self._unwritten.get(tier)
        if not is_stored:
            keys = unpack(pages.keys)
            self._note_unless_explained(keys, Reason.SAVE_SHED)
            if unwritten is None:
                unwritten = self._unwritten[tier] = EvictionReasonTable()
            unwritten.note(keys, Reason.SAVE_SHED, 0)
        elif unwritten is not None:
            unwritten.note(_listed_in(unwritten, pages.keys), Reason.NOT_STORED, 0)

    def explain_missing_page(self, key: bytes) -> Reason:
        codes, _ = self.table.of(unpack(key))
        return REASONS[int(codes[0])]

    def _note_unless_explained(self, keys: Keys, reason: Reason) -> None:
        """Record a reason for the pages that have no better one: an expired page stays expired."""
        if len(keys):
            codes, _ = self.table.of(keys)
            self.on_pages_missing(keys[np.isin(codes, _VAGUE_CODES)], reason)


def _listed_in(table: EvictionReasonTable, packed_keys: bytes) -> Keys:
    """Return those of the keys for which the table has a reason."""
    keys = unpack(packed_keys)
    codes, _ = table.of(keys)
    return keys.compress(codes != 0, axis=0)
