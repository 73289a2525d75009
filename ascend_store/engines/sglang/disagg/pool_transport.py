"""Moves chunks of KV between two servers through the pool, as pages in transit."""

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
"""One chunk is read while the next is written, so a whole prompt need not fit in the node."""
_PAGE_BYTES = 1 << 20
"""A key for each block would be too many keys, and a full memory has few larger gaps."""
_PAUSE_S, _RETRY_S = 0.001, 0.005
_SPARE_S = 1.0
"""A hold outlasts its chunk's deadline by this much, so that the sender is the first to notice."""
_TRANSIENT_ERRORS = {Reason.POOL_FULL, Reason.OVER_QUOTA, Reason.NODE_LATE, Reason.BACKEND_LATE}


class Chunk(NamedTuple):
    """Some blocks of one buffer group, which are written and announced together."""

    key: bytes
    device: Device
    plan: CopyPlan
    block_ids: Addresses
    is_remote: bool
    """Whether the chunk goes between two nodes, through their common backend."""

    @property
    def block_bytes(self) -> int:
        return self.plan.sources[0].block_bytes

    @property
    def blocks_per_page(self) -> int:
        """The count that spreads the blocks evenly over pages, so the last has little padding."""
        count = len(self.block_ids)
        return cdiv(count, cdiv(count, max(1, _PAGE_BYTES // self.block_bytes)))


class ChunkOwner(NamedTuple):
    """The request to which a chunk belongs."""

    deadline: float
    check: Callable[[], None]
    """Raises once the request has ended."""
    using_blocks: Callable[[], AbstractContextManager[None]]


class PoolTransport:
    """Writes and reads chunks, from any number of threads.

    A call retries while the node is full or late, and raises `PoolError` at its request's deadline.
    """

    def __init__(self, settings: Settings, num_local_ranks: int) -> None:
        self.memory, self._index = (
            NodeTransferClient(settings, num_local_ranks),
            NodeLookupClient(settings),
        )
        self._origin = PageOwner(IN_TRANSIT, settings.tenant)
        self._lock = threading.Lock()
        self._delivered: dict[str, list[Reason | None]] = {}
        self.memory.start()
        self._index.attach()

    def put(self, chunk: Chunk, name: str, owner: ChunkOwner) -> None:
        """Write a chunk, and return once it can be read. The caller must always `release` it."""
        self._promise(name, self._pages(chunk), owner, to_backend=chunk.is_remote)
        self._copy(chunk, owner, is_load=False)
        while chunk.is_remote and not self._is_delivered(name):
            _pause(owner, Reason.BACKEND_LATE)

    def get(self, chunk: Chunk, name: str, owner: ChunkOwner) -> None:
        if not chunk.is_remote:
            self._copy(chunk, owner, is_load=True)
            return
        try:
            self._promise(name, self._pages(chunk), owner, to_backend=False)  # for this node's copy
            self._copy(chunk, owner, is_load=True)
        finally:
            self.release(name)

    def release(self, name: str) -> None:
        with self._lock:
            if self._delivered.pop(name, None) is not None:
                self._index.release_hold(name)
                self._read_notices()

    def close(self) -> None:
        self.memory.close()
        with self._lock:
            self._index.close()

    def _pages(self, chunk: Chunk) -> PageRun:
        keys_per_page = chunk.blocks_per_page
        count = cdiv(len(chunk.block_ids), keys_per_page)
        keys = hashlib.shake_128(chunk.key).digest(count * KEY_BYTES)
        shape = PageShape((HEADER_BYTES + keys_per_page * chunk.block_bytes,))
        return PageRun(
            keys, b"", shape, bytes([Tier.BACKEND]) * count * chunk.is_remote, self._origin
        )

    def _promise(self, name: str, pages: PageRun, owner: ChunkOwner, to_backend: bool) -> None:
        may_start = True
        while True:
            seconds = max(0.0, owner.deadline - time.monotonic()) + _SPARE_S
            try:
                with self._lock:
                    if welcome := self._index.welcome():
                        if not welcome.supports_holds:
                            raise PoolError(Reason.NODE_DOWN)
                        self._read_notices()  # of an earlier node's end, too
                        if self._index.create_hold(name, [pages], seconds, to_backend):
                            self._delivered[name] = []
                            return
            except PoolError as error:
                if error.reason is Reason.NODE_DOWN and may_start:
                    may_start = False
                    self.memory.start()  # an embedded node is started again
                elif error.reason not in _TRANSIENT_ERRORS:
                    raise
            _pause(owner, Reason.NODE_LATE)

    def _copy(self, chunk: Chunk, owner: ChunkOwner, is_load: bool) -> None:
        keys_per_page = chunk.blocks_per_page
        copy = chunk.device.load if is_load else chunk.device.save

        def copy_blocks(first_page: int, payloads: Addresses) -> None:
            with owner.using_blocks():
                if not payloads.all():
                    raise PoolError(Reason.COPY_FAILED)
                stored = (payloads + np.arange(keys_per_page) * chunk.block_bytes).ravel()
                ids = chunk.block_ids[first_page * keys_per_page :][: len(stored)]
                copy(chunk.plan, ids, stored[: len(ids), None])

        copier = PageCopier(self.memory, self._pages(chunk), [0], is_load=is_load)
        while True:
            try:
                copier.copy(copy_blocks)
                return
            except PoolError as error:
                if error.reason not in _TRANSIENT_ERRORS:
                    raise
                _pause(owner, error.reason, _RETRY_S)

    def _is_delivered(self, name: str) -> bool:
        with self._lock:
            if not self._read_notices():
                raise PoolError(Reason.NODE_DOWN)
            outcomes = self._delivered.get(name, [])
        if failure := next(filter(None, outcomes), None):
            raise PoolError(failure)
        return bool(outcomes)

    def _read_notices(self) -> bool:
        """Record which chunks have reached the backend. Return False if the node is gone."""
        news = self._index.take_notifications()
        for name, failure in news.delivered:
            self._delivered.get(name, []).append(failure)
        return news.removed is not None


def _pause(owner: ChunkOwner, blame: Reason, seconds: float = _PAUSE_S) -> None:
    owner.check()
    if time.monotonic() >= owner.deadline:
        raise PoolError(blame)
    time.sleep(seconds)
