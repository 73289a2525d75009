"""The interface between the memory tier and an eviction policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import PageRun
from ascend_store.node.memory.index import Keys, PageIndex, Rows
from ascend_store.protocol.answers import Answer
from ascend_store.protocol.eviction_scores import EvictionScores

Clock = Callable[[], float]

HEAD = -1
"""The `parent` argument for a page that the evictor must treat as the first of its chain.

The page is then ranked without regard to any earlier page. A caller that has no new page to make
room for also passes this value to `victims`.
"""


class TenantEvictor(Protocol):
    """Keeps one tenant's evictable pages in the order in which they should be evicted.

    It identifies each page by its row in the index. It does not know which pages are leased, so the
    caller must skip those when it takes pages from `victims`.
    """

    def add(self, row: int, parent: int) -> None:
        """Start tracking a page.

        `parent` is the row of the preceding page of its chain, which this evictor tracks too. It is
        `NONE` if the preceding page is not in memory, and `HEAD` if the evictor must treat the new
        page as the start of a chain.
        """

    def use(self, rows: Rows) -> None:
        """Record a hit on these distinct pages of one chain, in order from the prompt's start."""

    def remove(self, row: int) -> None:
        """Stop tracking a page, because it has been dropped or retained."""

    def victims(self, parent: int) -> Iterator[int]:
        """Yield the rows of the pages that may be evicted to make room for a new page, least
        valuable first. `parent` is the row of the page before the new one in its chain, or `HEAD`
        or `NONE`. It matters because a new page is worth no more than its parent, without which it
        cannot hit.

        The caller may remove each page before it takes the next, or may skip the page.
        """


class LookupAccess(NamedTuple):
    """The keys of one lookup, and the row of each page that it names, or `NONE` for a miss."""

    keys: Keys
    keys_per_page: int
    checkpoints: Keys
    has_prefix: bool
    """Whether the model has full-attention layers, whose pages cover the whole prefix. If not, it
    stores only checkpoints.
    """
    page_rows: Rows
    checkpoint_rows: Rows
    short_rows: Rows
    """The row of the last short page that was found. It is empty if none was found."""
    request_id: str = ""
    """The id under which the engine will report the request's answer, if the lookup gave one."""
    num_tokens: int = 0
    """The length of the prompt, or 0 if the lookup did not give it."""

    @property
    def pages(self) -> Keys:
        """The key of each full-length page of the prompt, which is the last of every
        `keys_per_page` keys.
        """
        return self.keys[self.keys_per_page - 1 :: self.keys_per_page]


class PredictedScores(NamedTuple):
    """The eviction policy's scores for the full pages of one lookup.

    The pages are divided into runs, in order from the prompt's start, and the pages of a run share
    their scores. A page with a lower score is evicted sooner.
    """

    lengths: Sequence[int]
    """The number of pages in each run."""
    log_scores: NDArray[np.float32]
    """The logarithm of each score, with a row for each run of pages and a column for each age band.
    An age band is a range of the number of lookups since a page's last use.
    """
    trust: float
    """How far the policy relies on its own predictions, from 0 to 1. The effective scores are a
    weighted mean of `log_scores`, which has this weight, and `LRU_LOG_SCORES`, the scores that
    imitate LRU.
    """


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
        """Return the value of the page in this row, for comparison with other tenants' pages.

        Of the pages that each tenant would lose next, the one with the lowest value is evicted.
        """
        used_at: float = self.index.used_at.item(row)
        return used_at

    def declines_save(self, parent: int, rival: int) -> bool:
        """Return whether a new page is less valuable than the other tenant's page it would evict.

        `parent` is the row of the new page's parent, and `rival` the row of the other tenant's
        page. If the result is true, the new page is not saved.
        """
        return False

    def disk_scores(self, keys: bytes) -> EvictionScores | None:
        """Return the eviction scores of the pages with these concatenated keys, by which the disk
        tier decides which to evict first. Return None to have the disk evict them by LRU.
        """
        return None

    def predicted_scores(self) -> PredictedScores | None:
        """Return the scores that the policy gave to the pages of the latest lookup, so that the
        hit-rate estimator can simulate this policy. Return None to have the estimator simulate LRU.
        """
        return None

    def on_lookup(self, lookup: LookupAccess) -> None:
        """Observe a lookup, before `TenantEvictor.use` is called with the pages that it found."""
        return

    def on_save(self, pages: PageRun, parent: int, parent_bytes: int) -> None:
        """Observe a save before memory is allocated for its pages.

        `parent` is the row of the page before the first saved one, or `HEAD` or `NONE`.
        `parent_bytes` is the size of that page, or 0 if it is not in memory.
        """
        return

    def on_answer(self, request_id: str, answer: Answer) -> None:
        """Observe that a request has finished. The policy may have seen no lookup with this id, and
        an engine need not report any answer.
        """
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
        """Make these pages of an ended conversation the next that the evictor offers for eviction.

        It is called after `on_conversation_ended`. `rows` has the pages that no other conversation
        shares, with each parent before its children.
        """
        return


MakeEviction = Callable[[PageIndex, Clock], EvictionPolicy]
