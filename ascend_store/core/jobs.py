"""What the scheduler asks of the workers, and what they answer."""

from typing import NamedTuple

from ascend_store.core.reasons import Reason

KEY_BYTES = 16

ABSENT = -1
"""In a block table: the engine has no such block. In a load: leave this block of the page out."""


class Run(NamedTuple):
    """Pages of one shape that follow each other in a chain."""

    keys: bytes
    parent: bytes
    """The key of the page before the first. Empty at the chain's head."""
    block_ids: tuple[list[int], ...]
    """Per group, the ids of the engine's blocks, page by page."""
    bounds: tuple[int, ...]
    """Where each rank's shard starts in a page, then the page's size."""

    @property
    def num_pages(self) -> int:
        return len(self.keys) // KEY_BYTES


class Job(NamedTuple):
    """One load or save. Every rank gets it, and answers with exactly one `Outcome`."""

    id: int
    """Rises from job to job. A request's id will not do: it comes back after a preemption."""
    request_id: str
    is_load: bool
    runs: tuple[Run, ...]


class Outcome(NamedTuple):
    job_id: int
    failure: Reason | None
