"""The optional tables that the data path writes in passing, each behind its `FeatureGuard`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ascend_store.core.pages import PageOwner, Tier
from ascend_store.core.reasons import Reason
from ascend_store.features.kv_events.event_log import PageEventLog
from ascend_store.features.miss_analysis.eviction_reasons import EvictionReasonTable
from ascend_store.node.feature_guard import FeatureGuard
from ascend_store.node.memory.index import Keys


class GuardedFates(EvictionReasonTable):
    """After a failure, this table knows of no lost page."""

    def __init__(self, feature: FeatureGuard) -> None:
        super().__init__()
        self._feature = feature

    def note(self, keys: Keys, reason: Reason, now: float) -> None:
        self._feature.call(super().note, keys, reason, now)

    def of(self, keys: Keys) -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
        known = self._feature.call(super().of, keys)
        return known or (np.zeros(len(keys), np.uint8), np.zeros(len(keys), np.uint32))


class GuardedEvents(PageEventLog):
    """After a failure, events are dropped and the listeners in `on_removed` are not called."""

    def __init__(self, feature: FeatureGuard, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self._feature = feature

    def stored(
        self,
        tier: Tier,
        keys: bytes,
        origin: PageOwner | None,
        parents: bytes = b"",
        size_bytes: int = 0,
        stored_at: ArrayLike = 0,
    ) -> None:
        self._feature.call(super().stored, tier, keys, origin, parents, size_bytes, stored_at)

    def removed(
        self, tier: Tier, keys: bytes, reason: Reason, origin: PageOwner | None = None
    ) -> None:
        self._feature.call(super().removed, tier, keys, reason, origin)
