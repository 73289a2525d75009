"""What the scheduler asks of the workers, and what they answer."""

from math import inf
from typing import NamedTuple

from ascend_store.core.pages import KEY_BYTES, PageOwner, PageRun, PageShape
from ascend_store.core.reasons import Reason

ABSENT = -1
"""In a block table: the engine has no such block. In a load: leave this block of the page out."""


class ShardPlan(NamedTuple):
    """A page as the ranks of one engine copy it."""

    shapes: tuple[PageShape, ...]
    """Per rank, the page as its node holds it."""
    shards: tuple[tuple[int, ...], ...]
    """Per rank, those that it copies."""
    num_blocks: tuple[int, ...]
    """By `Section.group`."""
    is_checkpoint: bool
    fetched_bytes: int
    """By one node or, under direct transfer, by one rank."""


class PageCopy(NamedTuple):
    """`PageRun` for all ranks, and the blocks that they are copied to or from."""

    keys: bytes
    parent: bytes
    block_ids: tuple[list[int], ...]
    """Per group, the ids of the engine's blocks, page by page."""
    cut: ShardPlan
    tiers: bytes = b""
    origin: PageOwner = PageOwner()
    end: int = 0
    """The position, in tokens, at which its last page ends."""

    @property
    def num_pages(self) -> int:
        return len(self.keys) // KEY_BYTES

    def pages(self, rank: int) -> PageRun:
        return PageRun(self.keys, self.parent, self.cut.shapes[rank], self.tiers, self.origin)


class Job(NamedTuple):
    """One load or save. Every rank gets it, and answers with exactly one `JobOutcome`."""

    id: int
    """Rises from job to job. A request's id will not do: it comes back after a preemption."""
    request_id: str
    is_load: bool
    runs: tuple[PageCopy, ...]
    worth_s: float = inf
    """A load that has run for longer is given up, since computing would be quicker."""


class JobOutcome(NamedTuple):
    job_id: int
    failure: Reason | None
