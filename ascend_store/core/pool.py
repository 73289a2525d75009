"""The contract between an engine and the pool: one half for its scheduler, one for its workers."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.hit_rule import Presence


class PoolIndex(Protocol):
    """The scheduler's half. It has no thread, and no call waits for longer than it is told.

    A question gives a ticket. Polling it gives None until the answer is there, and raises
    `PoolError` once there will be none. The owner ends every ticket with `drop`.
    """

    def ask(self, prefix: bytes, per_page: int, checkpoints: bytes) -> int:
        """Start a lookup of a chain's keys. It marks pages as used, and protects none."""

    def presence(self, ticket: int, wait_s: float) -> Presence | None: ...

    def hold(self, keys: bytes) -> int:
        """Start keeping these pages in memory until the ticket is dropped."""

    def held(self, ticket: int, wait_s: float) -> bool | None:
        """Whether every one of the pages is held."""

    def drop(self, ticket: int) -> None: ...

    def report(self, counts: Mapping[str, int]) -> bool:
        """Add to the counts that the operator sees. False if they must be offered again."""


class Lease(Protocol):
    """Memory lent for one copy. Its addresses are valid until the `with` block ends."""

    @property
    def addresses(self) -> NDArray[np.int64]:
        """One for each of the leading keys, at least one. 0 where there is nothing to write."""

    def commit(self) -> None:
        """Declare the shards written. Without this, a write is abandoned."""


class PoolMemory(Protocol):
    """The worker's half. Calls are thread-safe, and raise `PoolError` by their deadline."""

    def read(self, keys: bytes, page_bytes: int) -> AbstractContextManager[Lease]: ...

    def write(
        self, keys: bytes, parent: bytes, page_bytes: int, shard: int, num_shards: int
    ) -> AbstractContextManager[Lease]: ...
