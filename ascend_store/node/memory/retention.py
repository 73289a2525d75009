"""Which pages are pinned: those that some pin names, as far as the bounds allow."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from ascend_store.core.pages import KEY_BYTES, PageOwner, split_keys
from ascend_store.node.memory.index import NONE, Rows, unpack
from ascend_store.node.memory.page_store import SLICE_PAGES, PageStore
from ascend_store.node.memory.shapes import salted
from ascend_store.node.memory.tenants import Tenant
from ascend_store.rules.model import RuleObserver


class RetentionTable(RuleObserver):
    """Pins stay within their tenant's bound and the node's budget, from their prompts' start.

    A *keep* is a pin that gives way to the others. What it has lost, it does not get back. A page
    that is promised for a hand-over is kept in the same way, and may exceed the bounds on pins by
    half, so that full pins do not stop hand-overs.
    """

    def __init__(self, store: PageStore) -> None:
        self._store = store
        self._pins: dict[str, bytes] = {}
        self._named: Counter[bytes] = Counter()
        self._keeps: dict[str, bytes] = {}
        self._named_by_keeps: Counter[bytes] = Counter()
        self._kept: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
        """By tenant, the sizes of the pages that only keeps have pinned, the newest last."""
        self._keepers: dict[bytes, str] = {}
        self.kept_bytes: Counter[str] = Counter()
        self._changes: list[Iterator[bool]] = []
        """Work in slices, in its order."""
        self._is_short = False
        """A named page may have found no room under the bounds."""
        self._awaited_bytes = 0
        """If not 0, the size of a named page that waits for others to free some of the budget."""
        self._needs_review = False
        store.rules.add_observer(self)

    @property
    def has_more(self) -> bool:
        return bool(self._changes) or self._needs_review

    @property
    def lasting_bytes(self) -> int:
        """The memory that the operator's pins hold, which no request can wait for."""
        return self._store.pinned_bytes - self.kept_bytes.total()

    def set(self, pin_id: str, origin_keys: Mapping[PageOwner, bytes], is_keep: bool) -> None:
        pins, named = (self._keeps, self._named_by_keeps) if is_keep else (self._pins, self._named)
        keys, before = b"".join(origin_keys.values()), pins.pop(pin_id, b"")
        if keys:
            pins[pin_id] = keys
        if keys != before:
            self._changes.append(self._replace(named, before, keys))
            self.advance()

    def ids(self, prefix: str) -> list[str]:
        return [pin_id for pin_id in (*self._pins, *self._keeps) if pin_id.startswith(prefix)]

    def room(self, tenant: Tenant, max_bytes: int) -> tuple[int, int]:
        """Return the room under the tenant's bound, and under the node's.

        Either is negative if pages must be unpinned. Holds and pages in transit never cause that.
        """
        store, budget = self._store, self._store.budget
        common = min(budget.max_pinned_bytes - store.pinned_bytes, max(budget.free_bytes, 0))
        return max_bytes - tenant.pinned_bytes, common

    def retry(self) -> None:
        """Pin the pages that had to wait for holds and hand-overs, if those have left room."""
        if 0 < self._awaited_bytes <= self._store.budget.free_bytes:
            self._awaited_bytes, self._needs_review = 0, True

    def advance(self) -> None:
        """One slice."""
        if self._needs_review and not self._changes:
            self._needs_review = False
            self._changes.append(self._review())
        if self._changes and not next(self._changes[0], False):
            del self._changes[0]

    def arrived(self, rows: Rows) -> None:
        if self._named or self._named_by_keeps:
            self._settle(rows)

    def fill_up(self) -> None:
        """Pinned pages have gone, so others may fit."""
        self._needs_review |= self._is_short

    def _replace(self, named: Counter[bytes], before: bytes, keys: bytes) -> Iterator[bool]:
        steps = [(part, +1) for part in _slices(keys)] + [(part, -1) for part in _slices(before)]
        effort = 0
        for part, sign in steps:
            if effort >= 2 * SLICE_PAGES:
                effort = 0
                yield True
            for key in split_keys(part):
                named[key] += sign
                if not named[key]:
                    del named[key]
                    if key not in self._named_by_keeps:
                        self._forget_kept(key)
            self._settle(rows_of(self._store, part))
            effort += len(part) // KEY_BYTES
        if before and named is self._named:
            self.fill_up()

    def _review(self) -> Iterator[bool]:
        """Let go from the newest pin's end, and then take from the oldest one's start."""
        self._is_short, pins = False, list(self._pins.values())
        for tenant in self._store.tenants:
            while self._evict_keep(tenant, 0):
                if not len(self._keepers) % (SLICE_PAGES // 4):
                    yield True
        for step in (-1, 1):
            for keys in pins[::step]:
                for part in _slices(keys)[::step]:
                    self._settle(rows_of(self._store, part)[::step], may_pin=step > 0)
                    yield True

    def _settle(self, rows: Rows, may_pin: bool = True) -> None:
        store, max_bytes = self._store, cache(self._store.tenants.max_pinned_bytes)
        ranked_by, held_keys = store.index.ranked_by, store.plugins.holds.held_keys
        for run, page_class in store.runs(rows):
            if page_class.owner.is_in_transit:
                continue
            tenant, size = page_class.tenant, page_class.size_bytes
            keys = split_keys(store.keys(run, page_class).tobytes())
            for row, key in zip(run.tolist(), keys, strict=True):
                is_named, is_kept = key in self._named, key in self._named_by_keeps
                if is_named:
                    self._forget_kept(key)
                    while may_pin and ranked_by.item(row) and self._evict_keep(tenant, size):
                        pass
                room = min(self.room(tenant, max_bytes(tenant.name)))
                if not ranked_by.item(row):
                    if not (is_named or is_kept) or (room < 0 and not may_pin):
                        store.unpin(row)
                elif (is_named or is_kept) and may_pin:
                    if is_kept and not is_named and key in held_keys:
                        own = min(max_bytes(tenant.name) * 3 // 2, tenant.max_bytes)
                        room = min(own - tenant.pinned_bytes, store.budget.free_bytes)
                    if room >= size:
                        store.pin(row)
                    elif is_named:
                        self._is_short = True
                        if store.budget.free_bytes < size:
                            self._awaited_bytes = size
                if is_kept and not (is_named or ranked_by.item(row) or key in self._keepers):
                    self._keepers[key], self._kept[tenant.name][key] = tenant.name, size
                    self.kept_bytes[tenant.name] += size

    def _evict_keep(self, tenant: Tenant, size_bytes: int) -> bool:
        """Let the newest page of a keep go, if that helps a pin of this size to fit."""
        if not self._kept:
            return False
        own, common = self.room(tenant, self._store.tenants.max_pinned_bytes(tenant.name))
        loser = tenant.name if own < size_bytes else self.kept_bytes.most_common(1)[0][0]
        if min(own, common) >= size_bytes or loser not in self._kept:
            return False
        self._forget_kept(key := next(reversed(self._kept[loser])))
        for row in rows_of(self._store, key).tolist():
            if not self._store.index.ranked_by.item(row):
                self._store.unpin(row)
        return True

    def _forget_kept(self, key: bytes) -> None:
        if (tenant := self._keepers.pop(key, None)) is not None:
            self.kept_bytes[tenant] -= self._kept[tenant].pop(key)
            if not self._kept[tenant]:
                del self._kept[tenant], self.kept_bytes[tenant]

    def on_quota_changed(self, tenant: str) -> None:
        self._needs_review |= bool(self._pins or self._keeps)


def rows_of(store: PageStore, packed: bytes) -> Rows:
    """Of the present pages that have these keys, be they whole or this node's part."""
    keys = unpack(packed)
    parts = {page_class.shape for page_class in store.classes.parts}
    forms = {form.tobytes(): form for form in (keys, *(salted(keys, shape) for shape in parts))}
    rows = np.concatenate([store.index.find(form) for form in forms.values()])
    rows = rows[(rows != NONE) & store.index.whole[rows]]
    return np.fromiter(dict.fromkeys(rows.tolist()), np.int32)


def _slices(keys: bytes) -> list[bytes]:
    step = SLICE_PAGES * KEY_BYTES
    return [keys[at : at + step] for at in range(0, len(keys), step)]
