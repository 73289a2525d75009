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
    """Another namespace of the same model that has stored the missed tokens, or may have, together
    with the settings in which it differs. It is None if there is no such namespace.
    """
    is_guess: bool = False
    """Whether this cause is only a guess: an engine with a similar namespace or another layout may
    have stored the missed tokens, but no search has confirmed that.
    """
    node: str = ""
    """For pages that were found on another node, the name of that node."""
