"""What the memory tier asks of an eviction policy."""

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
"""As a parent: this page starts its chain. `NONE` is a parent that is not in the pool."""


class TenantEvictor(Protocol):
    """Ranks one tenant's pages, by their rows in the index. It knows nothing of leases."""

    def add(self, row: int, parent: int) -> None: ...

    def use(self, rows: Rows) -> None:
        """A lookup found these distinct pages of one chain, given from its head on."""

    def remove(self, row: int) -> None: ...

    def victims(self, parent: int) -> Iterator[int]:
        """The pages that a new child of `parent` may replace, the least valuable first.

        The caller may remove each before it asks for the next.
        """


class LookupAccess(NamedTuple):
    """One lookup, and the row of each page or `NONE`."""

    keys: Keys
    keys_per_page: int
    checkpoints: Keys
    has_prefix: bool
    page_rows: Rows
    checkpoint_rows: Rows
    short_rows: Rows
    """The last short page that was found, if one was."""

    @property
    def pages(self) -> Keys:
        """Of the whole prefix pages."""
        return self.keys[self.keys_per_page - 1 :: self.keys_per_page]


class PredictedScores(NamedTuple):
    """What a lookup's whole pages will be worth, in runs from its head on."""

    lengths: Sequence[int]
    log_scores: NDArray[np.float32]
    """For each run and band of age, as logarithms."""
    trust: float
    """Their weight, from 0 to 1. The rest goes to `PLAIN_WORTH`."""


class EvictionPolicy(ABC):
    """One for a tier: it makes each tenant's `TenantEvictor`, and has whatever they share."""

    def __init__(self, index: PageIndex, clock: Clock) -> None:
        self.index, self.clock = index, clock

    @property
    def num_declined(self) -> int:
        """How often a policy has offered no victim because the new page was not worth one."""
        return 0

    @abstractmethod
    def new_evictor(self) -> TenantEvictor: ...

    def walk(self, policy: TenantEvictor) -> Iterator[int]:
        """All its pages, the least valuable first, at a small cost for each. None may change."""
        return policy.victims(HEAD)

    def rank(self, row: int) -> float:
        """Of several tenants' next victims, the lowest goes."""
        used_at: float = self.index.used_at.item(row)
        return used_at

    def declines_save(self, parent: int, rival: int) -> bool:
        """Whether a new child of `parent` should do without, and spare another tenant's page."""
        return False

    def disk_scores(self, keys: bytes) -> EvictionScores | None:
        """For the disk to evict by. With none, it goes by last use."""
        return None

    def predicted_scores(self) -> PredictedScores | None:
        """Of the last lookup, for the estimates at other sizes. With none, they go by last use."""
        return None

    def on_lookup(self, lookup: LookupAccess) -> None:
        """Comes before the `use` of what it found."""
        return

    def on_save(self, pages: PageRun, parent: int, parent_bytes: int) -> None:
        """Comes before room is made for these. The parent's size is 0 if it is not here."""
        return

    def on_read_expected(self, rows: Rows) -> None:
        """An engine is about to read these."""
        return

    def on_read(self, rows: Rows) -> None:
        """It has done so."""
        return

    def on_conversation_ended(self, pages: Keys, num_shared: int = 0) -> None:
        """A client says that no request will follow on from the one that had these pages.

        So many of them are known to be other conversations' as well.
        """
        return

    def demote(self, policy: TenantEvictor, rows: Rows) -> None:
        """Follows `finished`, with those of its own pages that this policy has, parents first."""
        return


MakeEviction = Callable[[PageIndex, Clock], EvictionPolicy]
