"""The interfaces through which a prefill/decode transfer takes part in one request.

The connector puts one of the two in `RequestInfo.transfer`. `features/disagg` implements both.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ascend_store.core.hit_rule import Hit
from ascend_store.core.jobs import PageCopy
from ascend_store.core.reasons import Reason
from ascend_store.scheduler.pending_lookup import PendingLookup


class TransferSender(ABC):
    """The prefill side. Another engine waits for the request's saves, so none of them is shed."""

    @abstractmethod
    def start(self, lookup: PendingLookup, num_tokens: int) -> None:
        """Handle each admission of the request. A hit of `num_tokens` will be saved."""

    @abstractmethod
    def on_save(self) -> None:
        """Handle a step in which some of the request's pages are due to be saved."""

    @abstractmethod
    def on_save_dropped(self, reason: Reason, runs: Sequence[PageCopy]) -> None:
        """Record that these pages will not be saved."""

    @abstractmethod
    def refuse(self, reason: Reason) -> None:
        """Record that the transfer cannot succeed. The first reason is kept."""


class TransferReceiver(ABC):
    """The decode side. The request waits for pages that another engine is still saving."""

    timeout_s: float
    """The minimum timeout of the request's load."""
    miss_reason: Reason | None = None
    """Why the pages that are absent did not come."""

    @abstractmethod
    def start(self, lookup: PendingLookup) -> None:
        """Handle the start of the request's lookup, from which its keys are known."""

    @abstractmethod
    def keeps_waiting(self, lookup: PendingLookup, hit: Hit, num_local: int) -> bool:
        """Return whether the request should wait for a longer hit. This may repeat the lookup."""

    @abstractmethod
    def close(self) -> None:
        """End the wait, because the engine has the pages or will do without them."""
