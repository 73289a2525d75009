"""The interface between the memory tier and an eviction policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import PageRun
from ascend_store.node.memory.index import Keys, PageIndex, Rows
from ascend_store.protocol.eviction_scores import EvictionScores

Clock = Callable[[], float]

HEAD = -1
"""The `parent` of a page that starts its chain. A parent that is not in memory is `NONE`."""


class TenantEvictor(Protocol):
    """Orders one tenant's evictable pages, which it knows by their rows. It ignores leases."""

    def add(self, row: int, parent: int) -> None:
        """Start tracking a page. `parent` is a row of this evictor, `HEAD` or `NONE`."""

    def use(self, rows: Rows) -> None:
        """Record a hit on these distinct pages of one chain, given from the head on."""

    def remove(self, row: int) -> None:
        """Stop tracking a page, because it has been dropped or retained."""

    def victims(self, parent: int) -> Iterator[int]:
        """Yield the pages that may be evicted for a new child of `parent`, least valuable first.

        The caller may remove each page before it takes the next, or may skip the page.
        """


class LookupAccess(NamedTuple):
    """The keys of one lookup, and the row of each page that it names, or `NONE` for a miss."""

    keys: Keys
    keys_per_page: int
    checkpoints: Keys
    has_prefix: bool
    """Whether the model stores prefix pages, as opposed to only checkpoints."""
    page_rows: Rows
    checkpoint_rows: Rows
    short_rows: Rows
    """The row of the last short page that was found. It is empty if none was found."""

    @property
    def pages(self) -> Keys:
        """The keys of the full prefix pages."""
        return self.keys[self.keys_per_page - 1 :: self.keys_per_page]


class PredictedScores(NamedTuple):
    """The policy's scores for the full pages of one lookup, in runs from the head on."""

    lengths: Sequence[int]
    """The number of pages in each run."""
    log_scores: NDArray[np.float32]
    """The logarithm of the score of each run (row) in each age band (column)."""
    trust: float
    """The weight of these scores, from 0 to 1. The rest goes to `LRU_LOG_SCORES`."""


class EvictionPolicy(ABC):
    """Creates each tenant's `TenantEvictor`, and holds the state that the evictors share.

    A memory tier has one policy. Only `new_evictor` is required. The other methods have defaults
    that suit a policy based on the time of last use.
    """

    def __init__(self, index: PageIndex, clock: Clock) -> None:
        self.index, self.clock = index, clock

    @property
    def num_declined(self) -> int:
        """The number of times that a new page scored too low to evict another page."""
        return 0

    @abstractmethod
    def new_evictor(self) -> TenantEvictor:
        """Return an empty evictor for a new tenant."""

    def walk(self, evictor: TenantEvictor) -> Iterator[int]:
        """Yield all of an evictor's pages, least valuable first, at a small cost per page.

        The evictor must not change until the walk has ended.
        """
        return evictor.victims(HEAD)

    def rank(self, row: int) -> float:
        """Return a number for comparing different tenants' victims. The lowest is evicted."""
        used_at: float = self.index.used_at.item(row)
        return used_at

    def declines_save(self, parent: int, rival: int) -> bool:
        """Return whether to decline a new child of `parent`, and keep another tenant's `rival`."""
        return False

    def disk_scores(self, keys: bytes) -> EvictionScores | None:
        """Return these pages' scores for the disk's eviction, or None to have it use LRU."""
        return None

    def predicted_scores(self) -> PredictedScores | None:
        """Return the last lookup's scores for the hit-rate estimator, or None for LRU."""
        return None

    def on_lookup(self, lookup: LookupAccess) -> None:
        """Observe a lookup, before `TenantEvictor.use` is called with the pages that it found."""
        return

    def on_save(self, pages: PageRun, parent: int, parent_bytes: int) -> None:
        """Observe a save before it allocates. `parent_bytes` is 0 if the parent is absent."""
        return

    def on_read_expected(self, rows: Rows) -> None:
        """Observe that an engine is about to load these pages."""
        return

    def on_read(self, rows: Rows) -> None:
        """Observe that an engine has finished loading these pages."""
        return

    def on_conversation_ended(self, pages: Keys, num_shared: int = 0) -> None:
        """Observe a client's hint that no request will continue the chain with these page keys.

        The first `num_shared` pages are known to belong to other conversations too.
        """
        return

    def demote(self, evictor: TenantEvictor, rows: Rows) -> None:
        """Make these pages the evictor's next victims.

        This follows `on_conversation_ended`. The rows are the unshared pages, parents first.
        """
        return


MakeEviction = Callable[[PageIndex, Clock], EvictionPolicy]
