"""Moves chunks of KV between two servers through the pool, as temporary pages under a hold."""

import hashlib
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from ascend_store.core.math import cdiv
from ascend_store.core.pages import IN_TRANSIT, KEY_BYTES, PageOwner, PageRun, PageShape, Tier
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.hostcopy import Addresses
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.settings import Settings
from ascend_store.worker.copy_plan import CopyPlan
from ascend_store.worker.devices import Device
from ascend_store.worker.page_copier import PageCopier

CHUNK_BYTES = 16 << 20
"""The size of a chunk. Chunks are pipelined, so a whole prompt need not fit in the node."""
_PAGE_BYTES = 1 << 20
"""The target size of a page.

One page per block would need too many keys, and a full node has few free ranges larger than this.
"""
_POLL_S, _RETRY_S = 0.001, 0.005
_HOLD_MARGIN_S = 1.0
"""The pool keeps a chunk's pages for this many seconds beyond the chunk's deadline, so that the
sender times out before the pages can be evicted.
"""
_TRANSIENT_ERRORS = {
    Reason.POOL_FULL,
    Reason.OVER_QUOTA,
    Reason.NODE_LATE,
    Reason.BACKEND_LATE,
    Reason.TIER_BUSY,
}


class Chunk(NamedTuple):
    """Blocks of one buffer group that are written and announced together."""

    key: bytes
    device: Device
    plan: CopyPlan
    block_ids: Addresses
    is_remote: bool
    """Whether the chunk passes from one node to another, through the backend that they share."""

    @property
    def block_bytes(self) -> int:
        return self.plan.sources[0].block_bytes

    @property
    def blocks_per_page(self) -> int:
        """The number of this chunk's blocks that go into each page. The blocks are spread evenly
        over the pages, so that the last page has little padding.
        """
        count = len(self.block_ids)
        return cdiv(count, cdiv(count, max(1, _PAGE_BYTES // self.block_bytes)))


class ChunkOwner(NamedTuple):
    """The deadline and the callbacks of the request that a chunk belongs to."""

    deadline: float
    check_open: Callable[[], None]
    """Raises an exception if the request has ended."""
    using_blocks: Callable[[], AbstractContextManager[None]]
    """Returns a context within which the request's blocks cannot be freed."""


class PoolTransport:
    """Writes the chunks of a P/D transfer to the pool, and reads them from it. Any number of
    threads may call it.

    A call retries while the node is full or slow, and raises `PoolError` at its request's deadline.
    """

    def __init__(self, settings: Settings, num_local_ranks: int) -> None:
        self.transfer_client = NodeTransferClient(settings, num_local_ranks)
        self._lookup_client = NodeLookupClient(settings)
        self._page_owner = PageOwner(IN_TRANSIT, settings.tenant)
        self._lock = threading.Lock()
        self._deliveries: dict[str, list[Reason | None]] = {}
        """For each chunk that this rank holds in the pool, by the hold's name, the results that the
        node has reported for writing the chunk to the backend.

        A result is None for a success, or else the reason for the failure.
        """
        self.transfer_client.start()
        self._lookup_client.attach()

    def put(self, chunk: Chunk, name: str, owner: ChunkOwner) -> None:
        """Write a chunk under a hold called `name`, and return once its readers can read it.

        The caller must `release` the hold, even if this raises an exception.
        """
        self._create_hold(name, self._pages(chunk), owner, to_backend=chunk.is_remote)
        self._copy(chunk, owner, is_load=False)
        while chunk.is_remote and not self._is_delivered(name):
            _sleep_or_time_out(owner, Reason.BACKEND_LATE)

    def get(self, chunk: Chunk, name: str, owner: ChunkOwner) -> None:
        """Read a chunk into this rank's blocks."""
        if not chunk.is_remote:
            self._copy(chunk, owner, is_load=True)
            return
        try:
            # This hold protects the copy that is fetched into the reader's own node.
            self._create_hold(name, self._pages(chunk), owner, to_backend=False)
            self._copy(chunk, owner, is_load=True)
        finally:
            self.release(name)

    def release(self, name: str) -> None:
        """Release a hold, if it is open, so that the node can free the chunk's pages."""
        with self._lock:
            if self._deliveries.pop(name, None) is not None:
                self._lookup_client.release_hold(name)
                self._read_notifications()

    def close(self) -> None:
        self.transfer_client.close()
        with self._lock:
            self._lookup_client.close()

    def _pages(self, chunk: Chunk) -> PageRun:
        blocks_per_page = chunk.blocks_per_page
        count = cdiv(len(chunk.block_ids), blocks_per_page)
        keys = hashlib.shake_128(chunk.key).digest(count * KEY_BYTES)
        shape = PageShape((HEADER_BYTES + blocks_per_page * chunk.block_bytes,))
        tiers = bytes([Tier.BACKEND]) * count if chunk.is_remote else b""
        return PageRun(keys, b"", shape, tiers, self._page_owner)

    def _create_hold(self, name: str, pages: PageRun, owner: ChunkOwner, to_backend: bool) -> None:
        may_start = True
        while True:
            seconds = max(0.0, owner.deadline - time.monotonic()) + _HOLD_MARGIN_S
            try:
                with self._lock:
                    if welcome := self._lookup_client.welcome():
                        if not welcome.supports_holds:
                            raise PoolError(Reason.NODE_DOWN)
                        self._read_notifications()  # also clears the notice of a lost node
                        if self._lookup_client.create_hold(name, [pages], seconds, to_backend):
                            self._deliveries[name] = []
                            return
            except PoolError as error:
                if error.reason is Reason.NODE_DOWN and may_start:
                    may_start = False
                    self.transfer_client.start()  # restarts an embedded node
                elif error.reason not in _TRANSIENT_ERRORS:
                    raise
            _sleep_or_time_out(owner, Reason.NODE_LATE)

    def _copy(self, chunk: Chunk, owner: ChunkOwner, is_load: bool) -> None:
        blocks_per_page = chunk.blocks_per_page
        copy = chunk.device.load if is_load else chunk.device.save

        def copy_blocks(first_page: int, payloads: Addresses) -> None:
            with owner.using_blocks():
                if not payloads.all():
                    raise PoolError(Reason.COPY_FAILED)
                stored = (payloads + np.arange(blocks_per_page) * chunk.block_bytes).ravel()
                ids = chunk.block_ids[first_page * blocks_per_page :][: len(stored)]
                copy(chunk.plan, ids, stored[: len(ids), None])

        copier = PageCopier(self.transfer_client, self._pages(chunk), [0], is_load=is_load)
        while True:
            try:
                copier.copy(copy_blocks)
                return
            except PoolError as error:
                if error.reason not in _TRANSIENT_ERRORS:
                    raise
                _sleep_or_time_out(owner, error.reason, _RETRY_S)

    def _is_delivered(self, name: str) -> bool:
        with self._lock:
            if not self._read_notifications():
                raise PoolError(Reason.NODE_DOWN)
            outcomes = self._deliveries.get(name, [])
        if failure := next(filter(None, outcomes), None):
            raise PoolError(failure)
        return bool(outcomes)

    def _read_notifications(self) -> bool:
        """Read the node's notifications, and record in `_deliveries` whether each write of a chunk
        to the backend succeeded. Return False if the connection to the node was lost, and otherwise
        True.
        """
        notifications = self._lookup_client.take_notifications()
        for name, failure in notifications.delivered:
            self._deliveries.get(name, []).append(failure)
        return notifications.removed is not None


def _sleep_or_time_out(owner: ChunkOwner, timeout_reason: Reason, seconds: float = _POLL_S) -> None:
    """Sleep before a retry. Raise instead if the request has ended or its deadline has passed."""
    owner.check_open()
    if time.monotonic() >= owner.deadline:
        raise PoolError(timeout_reason)
    time.sleep(seconds)
