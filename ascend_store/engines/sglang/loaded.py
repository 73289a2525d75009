"""What the server's own caches have from the pool, so that it does not outlive an invalidation."""

from collections.abc import Iterable
from math import inf

_MAX_LOADS = 1 << 18


class Loaded:
    """KV that rests on a page of one epoch must not be saved under the next.

    Whatever follows from a load has that load's first page in its chain, so only that is noted.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._epochs: dict[str, int] = {}
        self._oldest = self._oldest_unnoted = inf

    def add(self, first_hash: str, epoch: int) -> None:
        self._oldest = min(self._oldest, epoch)
        if len(self._epochs) < _MAX_LOADS:
            self._epochs.setdefault(first_hash, epoch)
        else:
            self._oldest_unnoted = min(self._oldest_unnoted, epoch)

    def forget(self, hashes: Iterable[str], epoch: int) -> None:
        """The server no longer has these."""
        for each in hashes if self._oldest < epoch else ():
            if self._epochs.get(each, epoch) < epoch:
                self._epochs.pop(each, None)

    def is_behind(self, chain: Iterable[str] | None, epoch: int) -> bool:
        """None is a chain whose start is not known."""
        if self._oldest >= epoch:
            return False
        if chain is None or self._oldest_unnoted < epoch:
            return True
        return any(self._epochs.get(each, epoch) < epoch for each in chain)
