"""The cause of a miss: its reason, and what is known about this particular case."""

from typing import NamedTuple

from ascend_store.core.reasons import Reason
from ascend_store.features.miss_analysis.similar_namespaces import NearMiss

UNEXPLAINED = frozenset(
    {
        Reason.NOT_STORED,
        Reason.NEEDS_SAME_BLOCK_SIZE,
        Reason.NEEDS_SAME_CP_SIZE,
        Reason.NEEDS_SAME_TP_SIZE,
    }
)
"""The reasons that an engine reports for absent pages. The node may find a more precise cause."""


class MissCause(NamedTuple):
    """Why some tokens missed. `messages.miss_message` turns it into the admin API's `Miss`."""

    reason: Reason
    lost_at: float = 0.0
    """When the pages were lost, in Unix seconds, or 0 if that does not apply."""
    shed_for: Reason | None = None
    """For `Reason.SAVE_SHED`, why the save was dropped."""
    near_miss: NearMiss | None = None
    """A similar namespace that has the pages, or may have them."""
    is_guess: bool = False
    """True if the other namespace or layout may have the pages, but no search has confirmed it."""
    node: str = ""
    """For pages that were found on another node, the name of that node."""
