"""The layouts in which each model's pages are stored, kept in step with the lower tiers.

A state machine, but for the wall clock, which dates what is stored.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

from ascend_store.core.pages import LayoutCompatKey, LayoutEntry, Tier
from ascend_store.node.tiers.direct_ranks import DirectRankRegistry
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.storage.layout_directory import NUM_SLOTS, Listings, layouts_key

_MAX_DIRECTORIES = 1024
FRESH_S = 1.0
"""A layout that another node has just listed may go unseen for so long."""
_IN_USE_S = 3600


@dataclass(eq=False)
class LayoutDirectory:
    key: bytes
    layout_entries: Listings = field(default_factory=dict)
    exchanged_at: dict[TierClient, float] = field(default_factory=dict)
    read_at: dict[TierClient, float] = field(default_factory=dict)
    offered_at: dict[TierClient, float] = field(default_factory=dict)
    """When the last exchange that no lookup waits for began. It is not fresh until that ends."""
    has_unrecorded_pages: bool | None = None
    """Whether the backend has this model's pages from before epoch 0 had a record, or None if it
    has not been asked. See `LayoutRegistry.look_for_unrecorded_pages`."""

    def learn(self, layout_entries: Listings) -> None:
        for listing, seen_at in layout_entries.items():
            self.layout_entries[listing] = max(seen_at, self.layout_entries.get(listing, 0))
        while len(self.layout_entries) >= NUM_SLOTS:
            del self.layout_entries[min(self.layout_entries, key=self.layout_entries.__getitem__)]

    def readable_by(self, own: LayoutEntry) -> list[LayoutEntry]:
        return [
            own,
            *(
                each
                for each in self.layout_entries
                if each.compat_key == own.compat_key and each != own
            ),
        ]

    def incompatible_layouts(self, own: LayoutEntry) -> list[LayoutCompatKey]:
        """The terms of engines in use that have the same model, and cannot share with this one."""
        since = self.layout_entries.get(own, 0) - _IN_USE_S
        layout_entries = self.layout_entries.items()
        return [
            each.compat_key
            for each, at in layout_entries
            if each.compat_key != own.compat_key and at > since
        ]


class LayoutRegistry:
    def __init__(
        self,
        tier_clients: Sequence[TierClient],
        ranks: DirectRankRegistry,
        clock: Callable[[], float],
    ) -> None:
        self._tier_clients, self._ranks, self._clock = tier_clients, ranks, clock
        self._by_key: dict[bytes, LayoutDirectory] = {}
        self._owed: dict[tuple[bytes, TierClient], LayoutDirectory] = {}
        """Those that have been used since the tier last had all of their listings."""

    def known(self, key: bytes) -> LayoutDirectory:
        """For one who only looks: nothing is listed, and nothing is owed."""
        directory = LayoutDirectory(key, has_unrecorded_pages=None if key else False)
        if key:
            directory = self._by_key[key] = self._by_key.pop(key, directory)
        if len(self._by_key) > _MAX_DIRECTORIES:
            oldest = self._by_key.pop(next(iter(self._by_key)))
            for tier_client in self._tier_clients:
                self._owed.pop((oldest.key, tier_client), None)
        return directory

    def use(self, key: bytes, listing: LayoutEntry) -> LayoutDirectory:
        directory = self.known(key)
        if key:
            if listing not in directory.layout_entries:
                directory.exchanged_at.clear()
                directory.offered_at.clear()
            directory.learn({listing: int(time.time())})
            self._owed |= {(key, tier_client): directory for tier_client in self._tier_clients}
        return directory

    def is_stale(self, directory: LayoutDirectory, tier_client: TierClient) -> bool:
        """And can be made fresh."""
        last = directory.exchanged_at.get(tier_client, -inf)
        is_in_reach = tier_client.moves_data or self._ranks.can_exchange
        return bool(directory.key) and is_in_reach and self._clock() > last + FRESH_S

    def is_unread(self, directory: LayoutDirectory, tier_client: TierClient) -> bool:
        last = directory.read_at.get(tier_client, -inf)
        return self.is_stale(directory, tier_client) and self._clock() > last + FRESH_S

    def read(
        self, directory: LayoutDirectory, tier_client: TierClient, then: Callable[[], None]
    ) -> None:
        """An exchange that adds nothing."""
        self._exchange(directory, tier_client, {}, then)

    def look_for_unrecorded_pages(
        self, directory: LayoutDirectory, tier_client: TierClient, then: Callable[[], None]
    ) -> None:
        """Read the directory that the first release kept in the backend, and take over its layouts.

        That release wrote no record of a namespace until it was invalidated. Since no later one
        writes this directory, it tells such pages from pages whose record has been lost.
        """

        def hear(layout_entries: Listings | None) -> None:
            if layout_entries is not None:
                directory.has_unrecorded_pages = bool(layout_entries)
                directory.learn(layout_entries)
            then()

        courier = tier_client if tier_client.moves_data else self._ranks
        courier.exchange(directory.key, {}, hear)

    def exchange(
        self, directory: LayoutDirectory, tier_client: TierClient, then: Callable[[], None]
    ) -> None:
        may_write = tier_client.knows_its_keys  # or a taken slot could show as free
        ours = dict(directory.layout_entries) if may_write else {}
        if may_write:
            self._owed.pop((directory.key, tier_client), None)
        self._exchange(directory, tier_client, ours, then)

    def tick(self) -> None:
        for (_, tier_client), directory in list(self._owed.items()):
            is_due = self._clock() > directory.offered_at.get(tier_client, -inf) + FRESH_S
            if is_due and tier_client.knows_its_keys and self.is_stale(directory, tier_client):
                directory.offered_at[tier_client] = self._clock()
                self.exchange(directory, tier_client, lambda: None)

    def _exchange(
        self,
        directory: LayoutDirectory,
        tier_client: TierClient,
        ours: Listings,
        then: Callable[[], None],
    ) -> None:
        key = layouts_key(directory.key) if tier_client.tier is Tier.BACKEND else directory.key
        courier = tier_client if tier_client.moves_data else self._ranks
        courier.exchange(key, ours, partial(self._hear, directory, tier_client, ours, then))

    def _hear(
        self,
        directory: LayoutDirectory,
        tier_client: TierClient,
        ours: Listings,
        then: Callable[[], None],
        theirs: Listings | None,
    ) -> None:
        if theirs is not None:
            directory.read_at[tier_client] = self._clock()
        theirs = theirs or {}
        if ours and directory.layout_entries.keys() <= ours.keys() | theirs.keys():
            directory.exchanged_at[tier_client] = self._clock()
        if ours.keys() - theirs.keys() and directory.key in self._by_key:
            self._owed[directory.key, tier_client] = directory
        directory.learn(theirs)
        then()
