"""The optional tables that the data path writes in passing, each behind its `Feature`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ascend_store.core.pages import Origin, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.events import Events
from ascend_store.node.fates import Fates
from ascend_store.node.features import Feature
from ascend_store.node.index import Keys


class GuardedFates(Fates):
    """After a failure, this table knows of no lost page."""

    def __init__(self, feature: Feature) -> None:
        super().__init__()
        self._feature = feature

    def note(self, keys: Keys, reason: Reason, now: float) -> None:
        self._feature.call(super().note, keys, reason, now)

    def of(self, keys: Keys) -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
        known = self._feature.call(super().of, keys)
        return known or (np.zeros(len(keys), np.uint8), np.zeros(len(keys), np.uint32))


class GuardedEvents(Events):
    """After a failure, events are dropped and the listeners in `on_removed` are not called."""

    def __init__(self, feature: Feature, clock: Callable[[], float]) -> None:
        super().__init__(clock)
        self._feature = feature

    def stored(
        self,
        tier: Tier,
        keys: bytes,
        origin: Origin | None,
        parents: bytes = b"",
        size_bytes: int = 0,
        stored_at: ArrayLike = 0,
    ) -> None:
        self._feature.call(super().stored, tier, keys, origin, parents, size_bytes, stored_at)

    def removed(
        self, tier: Tier, keys: bytes, reason: Reason, origin: Origin | None = None
    ) -> None:
        self._feature.call(super().removed, tier, keys, reason, origin)
