"""What a rank's loads and saves share: the staging, the backend's client and the counts."""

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
    """Thread-safe."""

    def __init__(self, staging: StagingBuffer, client: DirectBackendClient) -> None:
        self.staging, self.client = staging, client
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._has_warned = False

    def take(self, count: int, shape: PageShape, wait_s: float) -> list[int]:
        if not self.client.is_up:
            raise PoolError(Reason.BACKEND_DOWN)
        if slots := self.staging.take(count, shape.size_bytes, wait_s):
            return slots
        size, staging = format_size(shape.size_bytes), self.staging
        if slots is None and shape.size_bytes <= staging.size_bytes:
            self.client.fail(
                f"failed gets have retired {format_size(staging.retired_bytes)} of staging_memory, "
                f"and a page of {size} no longer fits; restart the engine with more of it",
                for_good=True,
            )
            raise PoolError(Reason.BACKEND_DOWN)
        if slots is None and not self._has_warned:
            self._has_warned = True
            logger.warning("pages of %s are not pooled: raise the setting staging_memory", size)
        raise PoolError(Reason.POOL_FULL)

    def count(self, what: str, num_pages: int, shape: PageShape | None = None) -> None:
        with self._lock:
            self._counts[f"pages_{what}.direct"] += num_pages
            if shape is not None:
                self._counts[f"bytes_{what}.direct"] += num_pages * sum(shape.sizes)

    def counts(self) -> Counter[str]:
        """Since the start."""
        with self._lock:
            return self._counts + Counter({"outages.direct": self.client.num_outages})


def only(pages: PageRun, wanted: Sequence[int]) -> PageRun:
    """Each rank moves its own shards."""
    sizes = tuple(size * (i in wanted) for i, size in enumerate(pages.shape.sizes))
    return pages._replace(shape=pages.shape._replace(sizes=sizes), tiers=b"")


def payloads(slots: list[int], shape: PageShape, wanted: Sequence[int]) -> NDArray[np.int64]:
    offsets = np.array(shape.payload_offsets(wanted), np.int64)
    return np.array(slots, np.int64)[:, None] + offsets
