"""A short memory of how pages were lost, to tell that from never having been stored."""

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.reasons import Reason
from ascend_store.node.memory.index import Keys, column

REASONS = (Reason.NOT_STORED, *(each for each in Reason if each is not Reason.NOT_STORED))
"""By the number that `EvictionReasonTable.of` gives."""
_CODES = {reason: code for code, reason in enumerate(REASONS)}
_FATE = np.dtype([("tag", np.uint32), ("at", np.uint32), ("code", np.uint8)])


class EvictionReasonTable:
    """Each loss takes a place in a fixed table, over whatever was there."""

    def __init__(self, size: int = 1 << 22) -> None:
        self._table = column(size, _FATE)

    def note(self, keys: Keys, reason: Reason, now: float) -> None:
        """`now` is in Unix seconds. `NOT_STORED` forgets."""
        fates = np.empty(len(keys), _FATE)
        fates["tag"], fates["at"], fates["code"] = keys[:, 1], now, _CODES[reason]
        self._table[self._slots(keys)] = fates

    def of(self, keys: Keys) -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
        """Each page's last loss, as a place in `REASONS`, and its time."""
        fates = self._table[self._slots(keys)]
        is_known = fates["tag"] == keys[:, 1].astype(np.uint32)
        return fates["code"] * is_known, fates["at"] * is_known

    def _slots(self, keys: Keys) -> NDArray[np.int64]:
        return keys[:, 0].view(np.int64) & (len(self._table) - 1)
