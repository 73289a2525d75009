"""The contract between an engine and the pool: one half for its scheduler, one for its workers."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.lookup import MAX_REQUEST_CHARS as MAX_REQUEST_CHARS  # TEMPORARY
from ascend_store.core.lookup import LookupRequest as LookupRequest  # TEMPORARY
from ascend_store.core.lookup import LookupResult
from ascend_store.core.pages import PageRun
from ascend_store.core.reasons import Mode, Reason
from ascend_store.protocol.hints import HintMessage
from ascend_store.protocol.request_stats import DroppedSave, RequestStats

HOLDER_MARK = "#"
"""Divides a promise's name from its holder. See `LookupClient.release`."""


class Notifications(NamedTuple):
    """What the node has said unasked."""

    orders: tuple[str, int, Mode] | None = None
    """A namespace, its epoch, and the engine's mode."""
    removed: bytes | None = b""
    """For an engine that follows them, the keys of pages that have left. None if any may have."""
    delivered: tuple[tuple[str, Reason | None], ...] = ()
    """Promises of pages in transit, by name: the backend has the pages, or why it never will."""


class LookupClient(Protocol):
    """The scheduler's half. It has no thread, and no call waits for longer than it is told.

    A question gives a ticket. Polling it gives nothing until the answer is there, and raises
    `PoolError` once there will be none. The owner ends every ticket with `drop`.
    """

    def ask(self, lookup: LookupRequest) -> int:
        """Start a lookup of a chain's keys. It marks pages as used, and protects none."""

    def presence(self, ticket: int, wait_s: float) -> LookupResult | None: ...

    def prefetch(self, pages: PageRun) -> None:
        """Have the first few that are in a lower tier fetched. It promises nothing."""

    def hold(self, runs: Sequence[PageRun]) -> int:
        """Start bringing these pages into memory, to stay until the ticket is dropped.

        Under direct transfer there is no such memory, and a fresh lookup is all the hold there is.
        """

    def held(self, ticket: int, wait_s: float) -> bool:
        """False until every one of the pages is held."""

    def drop(self, ticket: int) -> None: ...

    def report(
        self,
        counts: Mapping[str, int],
        visits: Iterable[RequestStats] = (),
        losses: Iterable[DroppedSave] = (),
    ) -> bool:
        """Add to what the operator sees. False if it must be offered again."""

    def hint(self, notice: HintMessage) -> bool:
        """False if there is no node to take it, or the pages are in no node's memory."""

    def promise(
        self, name: str, runs: Sequence[PageRun], seconds: float, travels: bool = True
    ) -> bool:
        """Keep these for another engine, be they stored already or not, until the name is released
        or so long has passed. If they are to travel, they go to the backend before all others.

        A name may be given again for more pages. False if there is no node that can take it.
        """

    def release(self, name: str) -> None:
        """End this node's promises of that name, whoever made them.

        Promises of the same pages may be named `NAME#HOLDER`, so that each ends by itself. Given
        only `NAME`, this ends those of the holder that has had them longest.
        """

    def news(self) -> Notifications:
        """Since the last call."""


@dataclass
class Lease:
    """Memory lent for one copy. Its addresses are valid until the `with` block ends."""

    addresses: NDArray[np.int64]
    """Of each shard's payload, in a row for each of the leading pages, at least one.

    A row is 0 where there is nothing to write.
    """
    committed: bool = False

    def commit(self) -> None:
        """Declare the shards written. Without this, a write is abandoned."""
        self.committed = True


class HostRegistrar(Protocol):
    """A worker's device, as the pool's memory sees it. Any thread may call it."""

    @property
    def index(self) -> int | None:
        """None for the CPU."""

    def enter(self) -> None:
        """Make it the calling thread's device."""

    def register_host(self, address: int, size_bytes: int) -> bool:
        """Let it reach this host memory directly. If False, copies still work, more slowly."""

    def unregister_host(self, address: int) -> None:
        """Undo one `register_host`. No copy may be under way there."""


class TransferClient(Protocol):
    """The worker's half. Calls are thread-safe, and raise `PoolError` by their deadline."""

    def read(self, pages: PageRun, shards: Sequence[int]) -> AbstractContextManager[Lease]:
        """While these are copied, the pool may fetch the pages that follow."""

    def write(self, pages: PageRun, shards: Sequence[int]) -> AbstractContextManager[Lease]: ...

    @property
    def place(self) -> str:
        """The same for ranks whose saves end in one place, so that only one saves a replica."""

    def register_for(self, device: HostRegistrar) -> None:
        """Start to register the leased memory with the device, in the background.

        Call this once start-up is over. It may be called again.
        """

    def close(self) -> None: ...
