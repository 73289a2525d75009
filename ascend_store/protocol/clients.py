"""The contract between an engine and the pool: one half for its scheduler, one for its workers."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.lookup import LookupRequest, LookupResult
from ascend_store.core.pages import PageRun
from ascend_store.core.reasons import Mode, Reason
from ascend_store.protocol.hints import HintMessage
from ascend_store.protocol.request_stats import DroppedSave, RequestStats

HOLDER_MARK = "#"
"""The separator between a hold's name and its holder. See `LookupClient.release_hold`."""


class Notifications(NamedTuple):
    """The messages that the node has pushed to the engine."""

    control: tuple[str, int, Mode] | None = None
    """A namespace, its epoch, and the engine's mode."""
    removed: bytes | None = b""
    """The keys of the pages that have left the node, or None if any page may have."""
    delivered: tuple[tuple[str, Reason | None], ...] = ()
    """Each hold of in-transit pages whose write-back has ended: its name, and any error."""


class LookupClient(Protocol):
    """The scheduler's client. It has no thread, and no call blocks beyond its `wait_s`.

    A request returns a ticket. Polling the ticket returns None or False until the reply arrives,
    and raises `PoolError` once no reply can come. The owner ends every ticket with `end_ticket`.
    """

    def start_lookup(self, lookup: LookupRequest) -> int:
        """Send a lookup, and return its ticket. It marks pages as used, but reserves none.

        The client fills in the id and the timeout of `lookup`, and may shorten its keys.
        """

    def poll_lookup(self, ticket: int, wait_s: float) -> LookupResult | None:
        """Return a lookup's result, or None if it has not come within `wait_s`."""

    def prefetch(self, pages: PageRun) -> None:
        """Ask the node to fetch the first few of these pages from a lower tier, if it can."""

    def reserve(self, runs: Sequence[PageRun]) -> int:
        """Ask the node to reserve these pages in memory until the returned ticket is ended.

        Direct transfer bypasses the node's memory, so nothing is reserved in that mode.
        """

    def poll_reservation(self, ticket: int, wait_s: float) -> bool:
        """Return whether all of the ticket's pages are reserved, waiting up to `wait_s`."""

    def end_ticket(self, ticket: int) -> None:
        """End a ticket, and any reservation that it stands for."""

    def report_stats(
        self,
        counts: Mapping[str, int],
        requests: Iterable[RequestStats] = (),
        dropped_saves: Iterable[DroppedSave] = (),
    ) -> bool:
        """Add to the engine's stats on the node. Return False if they must be sent again."""

    def send_hint(self, message: HintMessage) -> bool:
        """Send a hint. Return False if there is no node, or the pages bypass its memory."""

    def create_hold(
        self, name: str, runs: Sequence[PageRun], seconds: float, to_backend: bool = True
    ) -> bool:
        """Hold these pages for another engine, until the name is released or the TTL ends.

        The pages need not be stored yet. With `to_backend`, they are written to the backend before
        all others. A name may be reused for more pages. Return False if no node can take the hold.
        """

    def release_hold(self, name: str) -> None:
        """End this node's holds with that name, whoever made them.

        Holds on the same pages may be named `NAME#HOLDER`, so that each can be released separately.
        Given only `NAME`, this ends the holds of the oldest holder.
        """

    def take_notifications(self) -> Notifications:
        """Return the notifications that have come since the last call."""


@dataclass
class Lease:
    """Memory that is granted for one copy. Its addresses are valid until the `with` block ends."""

    addresses: NDArray[np.int64]
    """The address of each shard's payload, with a row for each granted page.

    At least the first page is granted. A row is 0 where there is nothing to write.
    """
    committed: bool = False

    def commit(self) -> None:
        """Declare the shards written. Without this, a write is abandoned."""
        self.committed = True


class HostRegistrar(Protocol):
    """Registers (page-locks) host memory with a worker's device. Any thread may call it."""

    @property
    def index(self) -> int | None:
        """The device's index, or None for the CPU."""

    def enter(self) -> None:
        """Make this device the calling thread's current device."""

    def register_host(self, address: int, size_bytes: int) -> bool:
        """Register this host memory, and return whether that worked. If not, copies are slower."""

    def unregister_host(self, address: int) -> None:
        """Undo one `register_host`. No copy may be under way there."""


class TransferClient(Protocol):
    """The worker's client. Calls are thread-safe, and raise `PoolError` by their deadline."""

    def read(self, pages: PageRun, shards: Sequence[int]) -> AbstractContextManager[Lease]:
        """Lease the leading pages for reading. Meanwhile the pool may fetch those that follow."""

    def write(self, pages: PageRun, shards: Sequence[int]) -> AbstractContextManager[Lease]:
        """Lease memory for these shards of the leading pages. `Lease.commit` stores them."""

    @property
    def location_id(self) -> str:
        """The id of where saves go. Of ranks with the same id, only one saves replicated KV."""

    def register_for(self, device: HostRegistrar) -> None:
        """Start to register the leased memory with the device, in the background.

        Call this once start-up is over. It may be called again.
        """

    def close(self) -> None: ...
