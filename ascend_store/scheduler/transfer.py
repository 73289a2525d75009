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
    """The prefill side of one request's P/D transfer. A decode engine waits for the request's
    pages, so their saves are never shed because of a backlog.
    """

    @abstractmethod
    def start(self, lookup: PendingLookup, num_tokens: int) -> None:
        """Start the transfer, or restart it after a preemption. The request will save the pages
        that the decode engine needs for a hit of `num_tokens` tokens.
        """

    @abstractmethod
    def on_save(self) -> None:
        """Handle a step in which some of the request's pages are due to be saved."""

    @abstractmethod
    def on_save_dropped(self, reason: Reason, runs: Sequence[PageCopy]) -> None:
        """Record that these pages will not be saved."""

    @abstractmethod
    def refuse(self, reason: Reason) -> None:
        """Record why the transfer cannot succeed. Only the first call's reason is reported."""


class TransferReceiver(ABC):
    """The decode side of one request's P/D transfer. It makes the request wait for the pages that
    the prefill engine is still saving.
    """

    timeout_s: float
    """The minimum timeout of the request's load."""
    miss_reason: Reason | None = None
    """The reason to report for tokens whose pages the prefill engine did not deliver."""

    @abstractmethod
    def start(self, lookup: PendingLookup) -> None:
        """Start to wait for the prefill engine's pages. `lookup` has the request's keys."""

    @abstractmethod
    def keeps_waiting(self, lookup: PendingLookup, hit: Hit, num_local: int) -> bool:
        """Return whether the request should wait for a longer hit. This may repeat the lookup."""

    @abstractmethod
    def close(self) -> None:
        """End the wait, because the engine has the pages or will do without them."""
