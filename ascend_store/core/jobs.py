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
    """For each rank, the sizes of the page's shards as that rank's node stores them."""
    shards: tuple[tuple[int, ...], ...]
    """For each rank, the indices of the page's shards that the rank copies."""
    num_blocks: tuple[int, ...]
    """The number of blocks that each group has in the page, indexed by `ShardSection.group`."""
    is_checkpoint: bool
    fetched_bytes: int
    """How many of the page's bytes one node must fetch from a lower tier to serve its ranks. Under
    direct transfer, it is how many one rank must fetch.
    """


class PageCopy(NamedTuple):
    """Consecutive pages of one prompt, and the engine's blocks that they are loaded into or saved
    from. Every rank receives the same `PageCopy`, and finds its own shards in `plan`.
    """

    keys: bytes
    parent: bytes
    block_ids: tuple[list[int], ...]
    """For each group, the ids of the engine's blocks, page by page."""
    plan: ShardPlan
    tiers: bytes = b""
    owner: PageOwner = PageOwner()
    end: int = 0
    """The token position at which the last of these pages ends."""

    @property
    def num_pages(self) -> int:
        return len(self.keys) // KEY_BYTES

    def pages(self, rank: int) -> PageRun:
        """Return the `PageRun` that this rank requests from its node."""
        return PageRun(self.keys, self.parent, self.plan.shapes[rank], self.tiers, self.owner)


class Job(NamedTuple):
    """One load or save. Every rank gets it, and answers with exactly one `JobOutcome`."""

    id: int
    """The job's serial number. The request's id cannot identify a job, since a request may have
    many.
    """
    request_id: str
    is_load: bool
    runs: tuple[PageCopy, ...]
    timeout_s: float = inf
    """How long a load may take before it fails, so that the engine computes the tokens instead of
    waiting for a slow tier. By default there is no limit.
    """
    queue_s: float = 0.0
    """How long a load may queue for a busy lower tier. Only the load of a P/D transfer does. Any
    other fails at once, so that the engine computes the tokens.
    """


class JobOutcome(NamedTuple):
    """One rank's reply to a job."""

    job_id: int
    failure: Reason | None
