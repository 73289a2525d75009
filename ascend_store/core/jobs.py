"""The load and save jobs that the scheduler sends to the workers, and their outcomes."""

from math import inf
from typing import NamedTuple

from ascend_store.core.pages import KEY_BYTES, PageOwner, PageRun, PageShape
from ascend_store.core.reasons import Reason

ABSENT = -1
"""The id of a block that the engine does not have. A load leaves such a block out."""


class ShardPlan(NamedTuple):
    """How the ranks of one engine share the copying of a page."""

    shapes: tuple[PageShape, ...]
    """For each rank, the page's shape on that rank's node."""
    shards: tuple[tuple[int, ...], ...]
    """For each rank, the shards that it copies."""
    num_blocks: tuple[int, ...]
    """The number of blocks in the page, indexed by `ShardSection.group`."""
    is_checkpoint: bool
    fetched_bytes: int
    """The bytes of the page that one node fetches. Under direct transfer, it is for one rank."""


class PageCopy(NamedTuple):
    """A run of pages and the blocks that it is copied to or from. All ranks get the same one."""

    keys: bytes
    parent: bytes
    block_ids: tuple[list[int], ...]
    """For each group, the ids of the engine's blocks, page by page."""
    plan: ShardPlan
    tiers: bytes = b""
    owner: PageOwner = PageOwner()
    end: int = 0
    """The position, in tokens, at which its last page ends."""

    @property
    def num_pages(self) -> int:
        return len(self.keys) // KEY_BYTES

    def pages(self, rank: int) -> PageRun:
        """Return the `PageRun` that this rank requests from its node."""
        return PageRun(self.keys, self.parent, self.plan.shapes[rank], self.tiers, self.owner)


class Job(NamedTuple):
    """One load or save. Every rank gets it, and answers with exactly one `JobOutcome`."""

    id: int
    """A counter of jobs. The request's id would not do, since a request may have many jobs."""
    request_id: str
    is_load: bool
    runs: tuple[PageCopy, ...]
    timeout_s: float = inf
    """A load's timeout, after which computing the tokens would have been quicker."""


class JobOutcome(NamedTuple):
    """One rank's reply to a job."""

    job_id: int
    failure: Reason | None
