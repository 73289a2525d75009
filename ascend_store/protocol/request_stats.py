"""The per-request stats that an engine sends to its node, so that the node can explain misses."""

from typing import NamedTuple

from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason


class RequestStats(NamedTuple):
    """How a request's lookup turned out, once it has been admitted and its load has ended."""

    request_id: str
    num_tokens: int
    num_local: int
    """The engine's own hit, in tokens."""
    hits: tuple[tuple[Tier, int], ...]
    """A (tier, number of tokens) pair for each tier that added to the engine's own hit."""
    misses: tuple[tuple[Reason, int], ...]
    """The missed tokens, as (reason, number of tokens) pairs in the order of the prompt. The node
    replaces `NOT_STORED` with a more exact reason, such as `EVICTED`, if it knows one.
    """


class DroppedSave(NamedTuple):
    """Pages whose save the engine dropped, or could not finish."""

    reason: Reason
    keys: bytes
