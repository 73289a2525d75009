"""Tracks the layouts in which each model's pages are stored, and syncs them with the lower tiers.

A tier stores a page under names that depend on the layout of the engine that saved it, and a
backend cannot list its keys. To find the pages of an engine with another TP or PP size, a lookup
must therefore know which layouts exist. Each tier stores that list as a *layout directory*. An
*exchange* is one call that adds this node's entries to a tier's directory and reads it back.

This is a state machine, except that it reads the wall clock to timestamp the entries.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

from ascend_store.core.pages import LayoutCompatKey, LayoutEntry, Tier
from ascend_store.node.tiers.direct_ranks import DirectRankRegistry
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.storage.layout_directory import NUM_SLOTS, DirectoryEntries, layouts_key

_MAX_DIRECTORIES = 1024
FRESH_S = 1.0
"""How long the node uses its copy of a tier's list of layouts before it syncs that list again. A
layout that another node has added may therefore be unknown here for this long.
"""
_IN_USE_S = 3600
"""A layout counts as in use for this long after an engine's last lookup with it."""


@dataclass(eq=False)
class LayoutDirectory:
    """This node's copy of the list of layouts in which one model's pages are stored. Each lower
    tier stores such a list too, and this class also records when the copy was last synced with
    each.
    """

    key: bytes
    layout_entries: DirectoryEntries = field(default_factory=dict)
    """Maps each known layout of the model to the Unix time at which an engine last used it."""
    exchanged_at: dict[TierClient, float] = field(default_factory=dict)
    """For each tier, when the node last finished a sync that sent the tier all the layouts in this
    list. Adding a new layout to the list clears these times, so that the list is synced again.
    """
    read_at: dict[TierClient, float] = field(default_factory=dict)
    """For each tier, when the node last read that tier's list of layouts successfully."""
    background_started_at: dict[TierClient, float] = field(default_factory=dict)
    """For each tier, when `LayoutRegistry.tick` last began to sync the list of layouts with it.
    This keeps `tick` from starting another sync at once, while the first is still in flight.
    """
    has_unrecorded_pages: bool | None = None
    """Whether the backend has pages of this model from the first release of ascend_store, which
    wrote no epoch record for a namespace that had never been invalidated. It is None until
    `LayoutRegistry.look_for_unrecorded_pages` has checked.
    """

    def learn(self, layout_entries: DirectoryEntries) -> None:
        """Add layouts, each with the time of its last use, to this copy of the model's list of
        layouts. If the list is full, drop the least recently used layouts.
        """
        for entry, seen_at in layout_entries.items():
            self.layout_entries[entry] = max(seen_at, self.layout_entries.get(entry, 0))
        while len(self.layout_entries) >= NUM_SLOTS:
            del self.layout_entries[min(self.layout_entries, key=self.layout_entries.__getitem__)]

    def readable_by(self, own: LayoutEntry) -> list[LayoutEntry]:
        """Return the layouts that an engine with the layout `own` can load, with `own` first."""
        return [
            own,
            *(
                each
                for each in self.layout_entries
                if each.compat_key == own.compat_key and each != own
            ),
        ]

    def incompatible_layouts(self, own: LayoutEntry) -> list[LayoutCompatKey]:
        """Return the `compat_key` of each layout in use that cannot share pages with `own`."""
        since = self.layout_entries.get(own, 0) - _IN_USE_S
        layout_entries = self.layout_entries.items()
        return [
            each.compat_key
            for each, at in layout_entries
            if each.compat_key != own.compat_key and at > since
        ]


class LayoutRegistry:
    """Caches, for each recently used model, the list of layouts in which its pages are stored (its
    `LayoutDirectory`). It keeps those lists in sync with the copies in the lower tiers.
    """

    def __init__(
        self,
        tier_clients: Sequence[TierClient],
        ranks: DirectRankRegistry,
        clock: Callable[[], float],
        wall_clock: Callable[[], float],
    ) -> None:
        self._wall_clock = wall_clock
        self._tier_clients, self._ranks, self._clock = tier_clients, ranks, clock
        self._by_key: dict[bytes, LayoutDirectory] = {}
        self._to_write: dict[tuple[bytes, TierClient], LayoutDirectory] = {}
        """The layout directories that must be written to a tier, by (directory's key, tier). A
        directory is added whenever an engine uses it, since that changes a layout's time of last
        use.
        """

    def get(self, key: bytes) -> LayoutDirectory:
        """Return this node's copy of the layout directory with this key, which is empty if it was
        not cached. Unlike `use`, this adds no layout and schedules no write to the tiers.
        """
        directory = LayoutDirectory(key, has_unrecorded_pages=None if key else False)
        if key:
            directory = self._by_key[key] = self._by_key.pop(key, directory)
        if len(self._by_key) > _MAX_DIRECTORIES:
            oldest = self._by_key.pop(next(iter(self._by_key)))
            for tier_client in self._tier_clients:
                self._to_write.pop((oldest.key, tier_client), None)
        return directory

    def use(self, key: bytes, entry: LayoutEntry) -> LayoutDirectory:
        """Record in the layout directory with this key that an engine is using the layout `entry`.
        Schedule a write of that directory to every lower tier, and return the directory.
        """
        directory = self.get(key)
        if key:
            if entry not in directory.layout_entries:
                directory.exchanged_at.clear()
                directory.background_started_at.clear()
            directory.learn({entry: int(self._wall_clock())})
            self._to_write |= {(key, tier_client): directory for tier_client in self._tier_clients}
        return directory

    def is_stale(self, directory: LayoutDirectory, tier_client: TierClient) -> bool:
        """Return whether the node should sync this layout directory with the tier. It should if the
        last sync is older than `FRESH_S`, and either the node or a rank can access the tier's data.
        """
        last = directory.exchanged_at.get(tier_client, -inf)
        is_reachable = tier_client.moves_data or self._ranks.can_exchange
        return bool(directory.key) and is_reachable and self._clock() > last + FRESH_S

    def is_unread(self, directory: LayoutDirectory, tier_client: TierClient) -> bool:
        """Return whether a search that must not write to the tier should read this layout directory
        from it. It should if a sync is due (`is_stale`) and the node has not read the tier's copy
        within the last `FRESH_S`.
        """
        last = directory.read_at.get(tier_client, -inf)
        return self.is_stale(directory, tier_client) and self._clock() > last + FRESH_S

    def read(
        self, directory: LayoutDirectory, tier_client: TierClient, on_done: Callable[[], None]
    ) -> None:
        """Read the tier's list of a model's layouts and add them to `directory`, without writing to
        the tier. Call `on_done` afterwards, even on failure.
        """
        self._exchange(directory, tier_client, {}, on_done)

    def look_for_unrecorded_pages(
        self, directory: LayoutDirectory, tier_client: TierClient, on_done: Callable[[], None]
    ) -> None:
        """Check whether the backend has pages of this model that the first release of ascend_store
        saved. Store the result in `directory.has_unrecorded_pages`, add the layouts of those pages
        to `directory`, and call `on_done`.

        That release wrote no epoch record until a namespace was invalidated. It also stored its
        layout directory under a backend key that no later release writes. An entry under that key
        therefore distinguishes pages that never had an epoch record from pages whose record was
        lost.
        """

        def on_entries(layout_entries: DirectoryEntries | None) -> None:
            if layout_entries is not None:
                directory.has_unrecorded_pages = bool(layout_entries)
                directory.learn(layout_entries)
            on_done()

        metadata_client = tier_client if tier_client.moves_data else self._ranks
        metadata_client.exchange(directory.key, {}, on_entries)

    def exchange(
        self, directory: LayoutDirectory, tier_client: TierClient, on_done: Callable[[], None]
    ) -> None:
        """Sync a layout directory with a tier: write the layouts that this node knows to the tier's
        copy, and add the layouts of that copy to `directory`. Call `on_done` afterwards, even on
        failure.
        """
        may_write = tier_client.is_connected
        ours = dict(directory.layout_entries) if may_write else {}
        if may_write:
            self._to_write.pop((directory.key, tier_client), None)
        self._exchange(directory, tier_client, ours, on_done)

    def tick(self) -> None:
        """Start to sync each layout directory that an engine has used with the lower tiers, at most
        once in `FRESH_S` for each directory and tier.
        """
        for (_, tier_client), directory in list(self._to_write.items()):
            is_due = (
                self._clock() > directory.background_started_at.get(tier_client, -inf) + FRESH_S
            )
            if is_due and tier_client.is_connected and self.is_stale(directory, tier_client):
                directory.background_started_at[tier_client] = self._clock()
                self.exchange(directory, tier_client, lambda: None)

    def _exchange(
        self,
        directory: LayoutDirectory,
        tier_client: TierClient,
        ours: DirectoryEntries,
        on_done: Callable[[], None],
    ) -> None:
        key = layouts_key(directory.key) if tier_client.tier is Tier.BACKEND else directory.key
        metadata_client = tier_client if tier_client.moves_data else self._ranks
        metadata_client.exchange(
            key, ours, partial(self._on_exchanged, directory, tier_client, ours, on_done)
        )

    def _on_exchanged(
        self,
        directory: LayoutDirectory,
        tier_client: TierClient,
        ours: DirectoryEntries,
        on_done: Callable[[], None],
        theirs: DirectoryEntries | None,
    ) -> None:
        """Finish the sync of a layout directory with a tier. `ours` has the layouts that the node
        sent, and `theirs` has those that the tier returned, or is None if the call failed.

        The returned layouts are added to `directory`. If the tier still lacks one of `ours`,
        another write is scheduled.
        """
        if theirs is not None:
            directory.read_at[tier_client] = self._clock()
        theirs = theirs or {}
        if ours and directory.layout_entries.keys() <= ours.keys() | theirs.keys():
            directory.exchanged_at[tier_client] = self._clock()
        if ours.keys() - theirs.keys() and directory.key in self._by_key:
            self._to_write[directory.key, tier_client] = directory
        directory.learn(theirs)
        on_done()
