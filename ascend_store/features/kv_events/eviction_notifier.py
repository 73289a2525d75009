"""Notifies the engines that publish KV events when pages leave the node."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from ascend_store.core.backend import Result
from ascend_store.core.namespace import NamespaceInfo
from ascend_store.core.pages import KEY_BYTES, PageOwner, PageShape, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.feature_guard import FeatureGuard
from ascend_store.node.memory.index import NONE, select_keys, unpack
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.plugins import BackgroundTask, NodeObserver, Send
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.protocol import wire

_BATCH_BYTES = 1024 * KEY_BYTES
_MAX_WAITING_BYTES = 4 << 20
"""The most bytes of removed pages' keys that may wait to be sent to the engines. Beyond that, the
engines get a single notice that any page may have been removed.
"""

Subscribers = Callable[[], Iterable[tuple[NamespaceInfo, Send]]]
"""A function that returns a pair for each engine that has asked to be notified of removed pages:
its namespace, and the function that sends it a message.
"""


class EvictionNotifier(NodeObserver, BackgroundTask):
    """Sends `PagesRemoved` to the engines that publish KV events, once a page is neither in the
    node's memory nor on its disk.

    If the disk cannot say whether it has a page, the page counts as removed. That is harmless,
    because the engine's next lookup finds the page and announces it again.
    """

    def __init__(
        self,
        memory: MemoryTier,
        tier_clients: Sequence[TierClient],
        subscribers: Subscribers,
        guard: FeatureGuard,
    ) -> None:
        """Create the notifier. `guard` catches an exception and turns off this feature, so that the
        exception does not end the node. The notifier needs it only for its callbacks on the disk's
        replies, because the node already calls the notifier's other methods through a guard.
        """
        self._memory, self._subscribers, self._guard = memory, subscribers, guard
        self._disk = next((each for each in tier_clients if each.tier is Tier.DISK), None)
        self._waiting: deque[tuple[Tier, bytes, PageOwner | None]] = deque()
        """The removed pages for which no notice has been sent yet, as (tier, keys, owner)."""
        self._waiting_bytes = 0
        self._is_querying_disk = False

    @property
    def has_more(self) -> bool:
        return bool(self._waiting) and not self._is_querying_disk

    def tick(self) -> None:
        """Notify the engines of the next batch of removed pages. If the pages have left memory and
        the node has a disk, first ask the disk which of them it still has, and leave those out.
        """
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            self.withdraw_all()
        if not self.has_more:
            return
        tier, keys, owner = self._waiting.popleft()
        while len(keys) < _BATCH_BYTES and self._waiting and self._waiting[0][::2] == (tier, owner):
            keys += self._waiting.popleft()[1]
        self._waiting_bytes -= len(keys)
        disk, subscribers = self._disk, self._subscribers_for(owner)
        if subscribers and owner and tier is Tier.MEMORY and disk and disk.is_connected:
            layout, num_shards, _ = subscribers[0][0].layout_entry
            shape = PageShape((1,) * num_shards[owner.is_checkpoint], layout)
            self._is_querying_disk = True
            disk.call(TierOp.PEEK, keys, shape, (), partial(self._on_peek, keys, owner))
        else:
            self._notify(keys, owner)

    def on_failure(self) -> None:
        self.withdraw_all()

    def withdraw_all(self) -> None:
        """Notify the engines that any page may have been removed, and empty the queue."""
        self._waiting.clear()
        self._waiting_bytes = 0
        for _, send in self._subscribers():
            send(wire.PagesRemoved(keys=b"", everything=True))

    def on_pages_removed(
        self, tier: Tier, keys: bytes, reason: Reason, owner: PageOwner | None = None
    ) -> None:
        if tier is not Tier.BACKEND and self._subscribers_for(owner):
            self._waiting_bytes += len(keys)
            for start in range(0, len(keys), _BATCH_BYTES):
                self._waiting.append((tier, keys[start : start + _BATCH_BYTES], owner))

    def _on_peek(self, keys: bytes, owner: PageOwner, results: bytes, _: object) -> None:
        self._is_querying_disk = False
        self._guard.call(self._notify_unless_on_disk, keys, owner, results)

    def _notify_unless_on_disk(self, keys: bytes, owner: PageOwner, results: bytes) -> None:
        self._notify(select_keys(keys, np.frombuffer(results, np.uint8) != Result.OK), owner)

    def _notify(self, keys: bytes, owner: PageOwner | None) -> None:
        if keys and (removed := select_keys(keys, self._memory.find(unpack(keys)) == NONE)):
            for _, send in self._subscribers_for(owner):
                send(wire.PagesRemoved(keys=removed))

    def _subscribers_for(self, owner: PageOwner | None) -> list[tuple[NamespaceInfo, Send]]:
        """Return the engines to notify about the removal of pages of this owner, which are the
        subscribed engines in its namespace. If `owner` is None, as for the disk's evictions, return
        all subscribed engines.
        """
        return [
            (info, send)
            for info, send in self._subscribers()
            if not owner or info.id == owner.namespace
        ]
