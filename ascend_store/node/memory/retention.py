"""Exempts pages from eviction on behalf of pins, keeps and holds.

A page is *retained* while it is exempt, whichever kind of entry names it. A retained page that no
pin names is *displaceable*. The three kinds share the tenant's quota `max_pinned_bytes` and the
node's budget of unevictable memory (`budget.py`), with these priorities:

    pin    High. A pin takes room from displaceable pages. Its pages that do not fit are retained
           as soon as there is room.
    keep   Low. A page that a pin has displaced does not get its room back.
    hold   Low, like a keep. It may exceed the tenant's limit by half, and use the part of the
           budget that pins cannot, so that a node full of pins still serves P/D transfers.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from ascend_store.core.pages import KEY_BYTES, split_keys
from ascend_store.node.memory.index import NONE, Rows, unpack
from ascend_store.node.memory.integrity import require
from ascend_store.node.memory.page_store import SLICE_PAGES, PageStore
from ascend_store.node.memory.retention_set import RetentionLimits, RetentionSet
from ascend_store.node.memory.shapes import salted
from ascend_store.node.memory.tenants import Tenant
from ascend_store.rules.model import RuleObserver

PIN_LIMITS = RetentionLimits()
"""The set of pins has no limit, since a node must follow every pin rule of its fleet.

The handler of `Pin` limits the pins instead, before it makes a rule.
"""
KEEP_LIMITS = RetentionLimits(max_entries=4096, max_keys=1 << 19, tenant_share=0.5)
HOLD_LIMITS = RetentionLimits(max_entries=1 << 14, max_keys=1 << 19)
_LAZY_RELEASES_PER_TURN = 4


class RetentionTable(RuleObserver):
    """Owns all pins, keeps and holds, and retains the pages that they name, within the limits.

    A feature changes its entries through `pins`, `keeps` or `holds`. Call `advance` for as long as
    `has_more`, since large changes are applied in slices.
    """

    def __init__(self, store: PageStore) -> None:
        self._store = store
        self._pin_refcounts: Counter[bytes] = Counter()
        """For each key, the number of pins that name it."""
        self._keep_or_hold_refcounts: Counter[bytes] = Counter()
        """For each key, the number of keeps and holds that name it."""
        high_priority = partial(self._on_keys_changed, self._pin_refcounts)
        low_priority = partial(self._on_keys_changed, self._keep_or_hold_refcounts)
        self.pins: RetentionSet[Any] = RetentionSet(PIN_LIMITS, high_priority)
        self.keeps: RetentionSet[Any] = RetentionSet(KEEP_LIMITS, low_priority)
        self.holds: RetentionSet[Any] = RetentionSet(HOLD_LIMITS, low_priority)

        self._displaceable_sizes: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
        """By tenant and key, the size of each displaceable page, the newest last.

        A displaceable page is one that only keeps and holds retain, so that a pin may take its room
        when a limit is reached.
        """
        self._tenant_of_displaceable: dict[bytes, str] = {}
        self.displaceable_bytes: Counter[str] = Counter()
        """The total size of each tenant's displaceable pages."""

        self._changes: deque[Iterator[bool]] = deque()
        """The changes of entries' keys that are not yet applied to the pages, in order. Each is a
        generator that does one slice of work per step, and yields True if more remains.
        """
        self._lazy_releases: deque[Iterator[bool]] = deque()
        """Releases of entries that are applied only while `_changes` is empty, so that they do not
        delay the retention of a new entry's pages.
        """
        self._has_unplaced_pins = False
        """Whether a page that a pin names may have been left evictable for lack of room."""
        self._awaited_bytes = 0
        """The size of a pin's page that did not fit in the budget of unevictable memory, or 0. Once
        the budget has that much room, `retry` schedules another attempt.
        """
        self._needs_rebalance = False
        store.rules.add_observer(self)

    @property
    def has_more(self) -> bool:
        """Whether `advance` has work to do."""
        has_changes = self._changes or self._lazy_releases or self._store.dropped_retained_keys
        return bool(has_changes) or self._needs_rebalance

    @property
    def pin_bytes(self) -> int:
        """The total size of the pages that at least one pin retains. Pages that only keeps and
        holds retain are not counted.

        It is known separately because pins last for hours, so no request should wait for this
        memory to become free.
        """
        return self._store.retained_bytes - self.displaceable_bytes.total()

    def room(self, tenant: Tenant, max_bytes: int) -> tuple[int, int]:
        """Return how many more bytes may be retained under the tenant's limit, which is
        `max_bytes`, and how many under the node's limit.

        A value is negative only if retained pages exceed that limit. Reservations and pages that
        are stored only for a P/D transfer also use the node's room, but cannot reduce it below 0.
        """
        store, budget = self._store, self._store.budget
        node_room = min(budget.max_retained_bytes - store.retained_bytes, max(budget.free_bytes, 0))
        return max_bytes - tenant.retained_bytes, node_room

    def advance(self) -> None:
        """Do one slice of the pending work of retaining pages and making pages evictable."""
        self._forget_dropped_pages()
        if self._changes or self._needs_rebalance:
            self._advance_changes()
            return
        for _ in range(_LAZY_RELEASES_PER_TURN):
            if not self._changes and self._lazy_releases:
                self._changes.append(self._lazy_releases.popleft())
            self._advance_changes()

    def arrived(self, rows: Rows) -> None:
        """Retain those of these newly stored pages that a pin, keep or hold names."""
        if self._pin_refcounts or self._keep_or_hold_refcounts:
            self._reconcile(rows)

    def retry(self) -> None:
        """Schedule another attempt to retain the pinned pages that did not fit in the node's budget
        of unevictable memory. Do nothing unless there is such a page and the budget now has room
        for it.
        """
        if 0 < self._awaited_bytes <= self._store.budget.free_bytes:
            self._awaited_bytes, self._needs_rebalance = 0, True

    def fill_up(self) -> None:
        """Schedule another attempt to retain the pages of pins that did not fit under the limits.

        Call it after retained pages have been dropped, which frees room.
        """
        self._needs_rebalance |= self._has_unplaced_pins

    def on_quota_changed(self, tenant: str) -> None:
        self._needs_rebalance |= bool(self.pins or self.keeps or self.holds)

    def check_integrity(self) -> None:
        """Raise `IntegrityError` if the entries, the refcounts and the retained pages disagree."""
        for entries in (self.pins, self.keeps, self.holds):
            entries.check_integrity()
        displaceable = {
            key: tenant for tenant, sizes in self._displaceable_sizes.items() for key in sizes
        }
        require(
            displaceable == self._tenant_of_displaceable,
            "the two tables of displaceable pages differ",
        )
        totals = Counter(
            {name: sum(sizes.values()) for name, sizes in self._displaceable_sizes.items()}
        )
        require(totals == self.displaceable_bytes, "a tenant's displaceable bytes are wrong")
        require(
            displaceable.keys() <= self._keep_or_hold_refcounts.keys(),
            "a displaceable page has no keep or hold",
        )
        if self._changes or self._lazy_releases or self._store.dropped_retained_keys:
            return  # The refcounts and the displaceable pages lag behind.

        for refcounts, owners in (
            (self._pin_refcounts, [*self.pins]),
            (self._keep_or_hold_refcounts, [*self.keeps, *self.holds]),
        ):
            expected = Counter(key for entry in owners for key in split_keys(entry.keys_to_retain))
            require(refcounts == expected, "the refcounts of retained keys differ from the entries")
        store, used = self._store, slice(self._store.index.num_rows + 1)
        is_retained = store.index.is_present[used] & (store.index.ranked_by[used] == 0)
        retained_keys = set()
        for run, page_class in store.runs(np.flatnonzero(is_retained).astype(np.int32)):
            if not page_class.owner.is_in_transit:
                for key in split_keys(store.keys(run, page_class).tobytes()):
                    is_named = key in self._pin_refcounts or key in self._keep_or_hold_refcounts
                    require(is_named, "a page is retained although no entry names it")
                    retained_keys.add(key)
        require(displaceable.keys() <= retained_keys, "a displaceable page is not retained")

    def _on_keys_changed(
        self, refcounts: Counter[bytes], old_keys: bytes, new_keys: bytes, *, lazily: bool = False
    ) -> None:
        if new_keys == old_keys:
            return
        change = self._replace_keys(refcounts, old_keys, new_keys)
        if lazily:
            self._lazy_releases.append(change)
        else:
            self._changes.append(change)
            self._advance_changes()

    def _advance_changes(self) -> None:
        if self._needs_rebalance and not self._changes:
            self._needs_rebalance = False
            self._changes.append(self._rebalance())
        if self._changes and not next(self._changes[0], False):
            self._changes.popleft()

    def _replace_keys(
        self, refcounts: Counter[bytes], old_keys: bytes, new_keys: bytes
    ) -> Iterator[bool]:
        """Apply a change of one pin's, keep's or hold's keys from `old_keys` to `new_keys`. Update
        `refcounts`, which counts the entries that name each key, and retain the pages or make them
        evictable to match. Yield True between slices of the work.

        The new keys are added before the old are removed, so that a page in both stays retained.
        """
        steps = [(keys, +1) for keys in _slices(new_keys)]
        steps += [(keys, -1) for keys in _slices(old_keys)]
        num_keys_done = 0
        for keys, delta in steps:
            if num_keys_done >= 2 * SLICE_PAGES:
                num_keys_done = 0
                yield True
            for key in split_keys(keys):
                refcounts[key] += delta
                if not refcounts[key]:
                    del refcounts[key]
                    if key not in self._keep_or_hold_refcounts:
                        self._forget_displaceable(key)
            self._reconcile(rows_of(self._store, keys))
            num_keys_done += len(keys) // KEY_BYTES
        if old_keys and refcounts is self._pin_refcounts:
            self.fill_up()

    def _rebalance(self) -> Iterator[bool]:
        """Make the retained pages fit the limits again, and use any room that has become free."""
        self._has_unplaced_pins = False
        keys_of_pins = [pin.keys for pin in self.pins]
        # 1. While a limit is exceeded, make displaceable pages evictable.
        for tenant in self._store.tenants:
            while self._displace_page(tenant, 0):
                if not len(self._tenant_of_displaceable) % (SLICE_PAGES // 4):
                    yield True
        # 2. While a limit is still exceeded, do so with pins' pages, from the newest pin's tail.
        for keys in reversed(keys_of_pins):
            for part in reversed(_slices(keys)):
                self._reconcile(rows_of(self._store, part)[::-1], may_retain=False)
                yield True
        # 3. Retain the pins' pages that fit, from the oldest pin's head.
        for keys in keys_of_pins:
            for part in _slices(keys):
                self._reconcile(rows_of(self._store, part))
                yield True

    def _reconcile(self, rows: Rows, may_retain: bool = True) -> None:
        """Bring the pages in `rows` in line with the pins, keeps and holds. Retain each page that
        one of them names, as far as the limits on retained memory allow, and make every other page
        evictable.

        If `may_retain` is False, no page becomes retained, and even the pages that are named are
        made evictable, until no limit is exceeded.
        """
        self._forget_dropped_pages()
        store, max_bytes = self._store, cache(self._store.tenants.max_pinned_bytes)
        is_evictable, held_keys = store.index.ranked_by.item, store.plugins.holds.held_keys
        for run, page_class in store.runs(rows):
            if page_class.owner.is_in_transit:
                continue
            tenant, size = page_class.tenant, page_class.size_bytes
            keys = split_keys(store.keys(run, page_class).tobytes())
            for row, key in zip(run.tolist(), keys, strict=True):
                has_pin, has_keep_or_hold = (
                    key in self._pin_refcounts,
                    key in self._keep_or_hold_refcounts,
                )
                if has_pin:
                    self._forget_displaceable(key)
                    while may_retain and is_evictable(row) and self._displace_page(tenant, size):
                        pass
                room = min(self.room(tenant, max_bytes(tenant.name)))
                if not is_evictable(row):
                    if not (has_pin or has_keep_or_hold) or (room < 0 and not may_retain):
                        store.make_evictable(row)
                elif (has_pin or has_keep_or_hold) and may_retain:
                    if not has_pin and key in held_keys:
                        hold_limit = min(max_bytes(tenant.name) * 3 // 2, tenant.max_bytes)
                        room = min(hold_limit - tenant.retained_bytes, store.budget.free_bytes)
                    if room >= size:
                        store.retain(row)
                    elif has_pin:
                        self._has_unplaced_pins = True
                        if store.budget.free_bytes < size:
                            self._awaited_bytes = size
                is_displaceable = has_keep_or_hold and not has_pin and not is_evictable(row)
                if is_displaceable and key not in self._tenant_of_displaceable:
                    self._tenant_of_displaceable[key] = tenant.name
                    self._displaceable_sizes[tenant.name][key] = size
                    self.displaceable_bytes[tenant.name] += size

    def _displace_page(self, tenant: Tenant, size_bytes: int) -> bool:
        """Make room for a pinned page of `size_bytes`, if it does not fit, by making one
        displaceable page evictable. A displaceable page is one that only keeps and holds retain.
        Return whether a page was displaced.

        If `tenant`'s limit is the obstacle, that tenant's newest displaceable page is chosen.
        Otherwise it is the newest of the tenant that has the most displaceable bytes.
        """
        if not self._displaceable_sizes:
            return False
        limit = self._store.tenants.max_pinned_bytes(tenant.name)
        tenant_room, node_room = self.room(tenant, limit)
        victim = (
            tenant.name
            if tenant_room < size_bytes
            else self.displaceable_bytes.most_common(1)[0][0]
        )
        if min(tenant_room, node_room) >= size_bytes or victim not in self._displaceable_sizes:
            return False
        key = next(reversed(self._displaceable_sizes[victim]))
        self._forget_displaceable(key)
        for row in rows_of(self._store, key).tolist():
            if not self._store.index.ranked_by.item(row):
                self._store.make_evictable(row)
        return True

    def _forget_dropped_pages(self) -> None:
        """Remove from the records of displaceable pages those that the store has dropped, for
        example because they expired. A displaceable page is one that only keeps and holds retain.
        """
        while self._store.dropped_retained_keys:
            self._forget_displaceable(self._store.dropped_retained_keys.pop())

    def _forget_displaceable(self, key: bytes) -> None:
        if (tenant := self._tenant_of_displaceable.pop(key, None)) is not None:
            self.displaceable_bytes[tenant] -= self._displaceable_sizes[tenant].pop(key)
            if not self._displaceable_sizes[tenant]:
                del self._displaceable_sizes[tenant], self.displaceable_bytes[tenant]


def rows_of(store: PageStore, packed: bytes) -> Rows:
    """Return the rows of the present pages that have these keys, each row once.

    This includes pages of which this node has only some shards, whose keys are salted in the index.
    """
    keys = unpack(packed)
    shapes = {page_class.shape for page_class in store.classes.partial}
    forms = {form.tobytes(): form for form in (keys, *(salted(keys, shape) for shape in shapes))}
    rows = np.concatenate([store.index.find(form) for form in forms.values()])
    rows = rows[(rows != NONE) & store.index.is_present[rows]]
    return np.fromiter(dict.fromkeys(rows.tolist()), np.int32)


def _slices(keys: bytes) -> list[bytes]:
    step = SLICE_PAGES * KEY_BYTES
    return [keys[start : start + step] for start in range(0, len(keys), step)]
