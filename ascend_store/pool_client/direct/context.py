"""The state that a rank's loads and saves share under direct transfer: the staging buffer, the
backend's client and the counters.
"""

import logging
import threading
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import PageRun, PageShape
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.pool_client.direct.backend_client import DirectBackendClient
from ascend_store.pool_client.direct.staging import StagingBuffer
from ascend_store.settings import format_size

logger = logging.getLogger(__name__)


class DirectContext:
    """Holds one rank's staging buffer, backend client and counters. It is thread-safe."""

    def __init__(self, staging: StagingBuffer, client: DirectBackendClient) -> None:
        self.staging, self.client = staging, client
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._has_warned = False

    def allocate_slots(self, count: int, shape: PageShape, wait_s: float) -> list[int]:
        """Return the addresses of 1 to `count` staging slots, or raise `PoolError`."""
        if not self.client.is_up:
            raise PoolError(Reason.BACKEND_DOWN)
        if slots := self.staging.allocate(count, shape.size_bytes, wait_s):
            return slots
        size, staging = format_size(shape.size_bytes), self.staging
        if slots is None and shape.size_bytes <= staging.size_bytes:
            self.client.fail_permanently(
                f"failed gets have retired {format_size(staging.retired_bytes)} of staging_memory, "
                f"and a page of {size} no longer fits; restart the engine with a larger value",
            )
            raise PoolError(Reason.BACKEND_DOWN)
        if slots is None and not self._has_warned:
            self._has_warned = True
            logger.warning("pages of %s are not pooled: raise the setting staging_memory", size)
        raise PoolError(Reason.POOL_FULL)

    def count(self, event: str, num_pages: int, shape: PageShape | None = None) -> None:
        """Add `num_pages` to the counter of an event, such as "fetched" or "written". If `shape` is
        given, also add the pages' size to the event's byte counter.
        """
        with self._lock:
            self._counts[f"pages_{event}.direct"] += num_pages
            if shape is not None:
                self._counts[f"bytes_{event}.direct"] += num_pages * sum(shape.sizes)

    def counts(self) -> Counter[str]:
        """Return a copy of this rank's counters, by name, as totals since the rank started."""
        with self._lock:
            return self._counts + Counter({"outages.direct": self.client.num_outages})


def select_shards(pages: PageRun, shards: Sequence[int]) -> PageRun:
    """Return a copy of `pages` in whose shape every shard other than `shards` has size 0. Under
    direct transfer, each rank moves only its own shards.
    """
    sizes = tuple(size if i in shards else 0 for i, size in enumerate(pages.shape.sizes))
    return pages._replace(shape=pages.shape._replace(sizes=sizes), tiers=b"")


def payload_addresses(
    slots: list[int], shape: PageShape, shards: Sequence[int]
) -> NDArray[np.int64]:
    """Return the addresses of the KV data of these `shards`, for pages that are stored at the
    staging addresses `slots`. The array has a row for each slot and a column for each shard.
    """
    offsets = np.array(shape.payload_offsets(shards), np.int64)
    return np.array(slots, np.int64)[:, None] + offsets
