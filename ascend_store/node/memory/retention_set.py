"""A set of pins, of keeps or of holds, with their expiry and the limits on their number."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Generic, NamedTuple, Protocol, TypeVar

from ascend_store.core.pages import KEY_BYTES
from ascend_store.node.memory.integrity import require

_MIN_HEAP_SIZE_TO_COMPACT = 64


@dataclass(eq=False, slots=True, kw_only=True)
class Retention:
    """One pin, keep or hold. A feature subclasses it to add its own fields.

    Once the entry is in a `RetentionSet`, change these fields only through that set.
    """

    id: str
    keys: bytes = b""
    """The concatenated keys of the pages to retain. If the limits on retained memory leave no room
    for all of the pages, the first ones are retained.
    """
    expires_at: float = inf
    tenant: str = ""
    """The tenant against whose share of the `RetentionLimits` this pin, keep or hold counts."""
    is_in_transit: bool = False
    """Whether the pages are stored only for a P/D transfer. Such pages are never evicted anyway, so
    this entry need not retain them.
    """

    @property
    def num_keys(self) -> int:
        return len(self.keys) // KEY_BYTES

    @property
    def keys_to_retain(self) -> bytes:
        return b"" if self.is_in_transit else self.keys


class RetentionLimits(NamedTuple):
    """Limits on how many pins, keeps or holds a `RetentionSet` has, and on their total keys.

    They bound the memory of the bookkeeping, and not the memory of the pages.
    """

    max_entries: float = inf
    max_keys: float = inf
    tenant_share: float = 1.0
    """The fraction of `max_entries` and of `max_keys` that one tenant may use."""


class KeyListener(Protocol):
    """A callback that receives an entry's packed keys before and after each change of the entry.

    `RetentionTable` implements it, to retain the new pages and make the old ones evictable.
    """

    def __call__(self, old_keys: bytes, new_keys: bytes, *, lazily: bool = False) -> None: ...


EntryT = TypeVar("EntryT", bound=Retention)


class RetentionSet(Generic[EntryT]):
    """Contains all pins, all keeps or all holds of a node, by id.

    Iteration starts at the entry that was put longest ago.

    The set reads no clock, because the kinds use different ones: a pin is replicated between nodes
    and expires by the wall clock, while keeps and holds expire by the monotonic clock. The feature
    that owns the entries passes its time to `expired`.
    """

    def __init__(self, limits: RetentionLimits, on_keys_changed: KeyListener) -> None:
        self.limits = limits
        self._on_keys_changed = on_keys_changed
        self._entries: dict[str, EntryT] = {}
        self._by_tenant: dict[str, dict[str, EntryT]] = {}
        self._num_keys = 0
        self._num_keys_by_tenant: Counter[str] = Counter()
        self._expiries: list[tuple[float, str]] = []
        """A min-heap of (expiry time, entry id). An item stays in it after its entry has been
        released or renewed, and `expired` skips such items.
        """

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[EntryT]:
        """Iterate over a snapshot, so that the caller may release entries on the way."""
        return iter(list(self._entries.values()))

    def get(self, entry_id: str) -> EntryT | None:
        return self._entries.get(entry_id)

    def of_tenant(self, tenant: str) -> list[EntryT]:
        return list(self._by_tenant.get(tenant, {}).values())

    def has_room(self, *, more_entries: int, more_keys: int, tenant: str = "") -> bool:
        """Return whether this many more entries and keys fit the set's and the tenant's limits."""
        max_entries, max_keys, share = self.limits
        return (
            len(self._entries) + more_entries <= max_entries
            and self._num_keys + more_keys <= max_keys
            and len(self._by_tenant.get(tenant, ())) + more_entries <= max_entries * share
            and self._num_keys_by_tenant[tenant] + more_keys <= max_keys * share
        )

    def put(self, entry: EntryT) -> None:
        """Add a pin, keep or hold, replacing any that has the same id, and start to retain its
        pages. This does not enforce the set's limits, which the caller can check with `has_room`.

        A page that is not in memory is retained when it arrives. A long prompt is retained over
        several turns of the node's main loop.
        """
        old_keys = b""
        if (old := self._entries.get(entry.id)) is not None:
            old_keys = old.keys_to_retain
            self._remove(old)
        self._add(entry)
        self._schedule_expiry(entry)
        self._on_keys_changed(old_keys, entry.keys_to_retain)

    def set_keys(self, entry: EntryT, keys: bytes) -> None:
        """Replace an entry's page keys, and move the entry to the end of the iteration order."""
        old_keys = entry.keys_to_retain
        self._remove(entry)
        entry.keys = keys
        self._add(entry)
        self._on_keys_changed(old_keys, entry.keys_to_retain)

    def renew(self, entry: EntryT, expires_at: float) -> None:
        """Postpone an entry's expiry. A renewal never shortens the entry's life."""
        if expires_at > entry.expires_at:
            entry.expires_at = expires_at
            self._schedule_expiry(entry)

    def release(self, entry: EntryT, *, lazily: bool = False) -> None:
        """Remove an entry, and make evictable those of its pages that no other entry names.

        With `lazily`, the entry is removed at once and its pages are handled in the background. Use
        that where thousands of entries may end together.
        """
        self._remove(entry)
        self._on_keys_changed(entry.keys_to_retain, b"", lazily=lazily)

    def expired(self, now: float) -> list[EntryT]:
        """Return the entries whose TTL has run out. The caller must `release` each of them."""
        due: dict[str, EntryT] = {}
        while self._expiries and self._expiries[0][0] <= now:
            _, entry_id = heapq.heappop(self._expiries)
            entry = self._entries.get(entry_id)
            if entry is not None and entry.expires_at <= now:
                due[entry_id] = entry
        return list(due.values())

    def check_integrity(self) -> None:
        """Raise `IntegrityError` if the counters or the expiry heap disagree with the entries."""
        by_tenant: dict[str, dict[str, EntryT]] = {}
        num_keys: Counter[str] = Counter()
        scheduled = set(self._expiries)
        for entry in self._entries.values():
            by_tenant.setdefault(entry.tenant, {})[entry.id] = entry
            num_keys[entry.tenant] += entry.num_keys
            require((entry.expires_at, entry.id) in scheduled, f"{entry.id} would never expire")
        require(by_tenant == self._by_tenant, "the index by tenant differs from the entries")
        require(num_keys == self._num_keys_by_tenant, "a tenant's number of retained keys is wrong")
        require(num_keys.total() == self._num_keys, "the number of retained keys is wrong")

    def _add(self, entry: EntryT) -> None:
        self._entries[entry.id] = entry
        self._by_tenant.setdefault(entry.tenant, {})[entry.id] = entry
        self._num_keys += entry.num_keys
        self._num_keys_by_tenant[entry.tenant] += entry.num_keys

    def _remove(self, entry: EntryT) -> None:
        del self._entries[entry.id], self._by_tenant[entry.tenant][entry.id]
        self._num_keys -= entry.num_keys
        self._num_keys_by_tenant[entry.tenant] -= entry.num_keys
        if not self._by_tenant[entry.tenant]:
            del self._by_tenant[entry.tenant], self._num_keys_by_tenant[entry.tenant]

    def _schedule_expiry(self, entry: EntryT) -> None:
        heapq.heappush(self._expiries, (entry.expires_at, entry.id))
        # Most holds are released long before their TTL, so outdated items would pile up.
        if len(self._expiries) > max(2 * len(self._entries), _MIN_HEAP_SIZE_TO_COMPACT):
            self._expiries = [(each.expires_at, each.id) for each in self._entries.values()]
            heapq.heapify(self._expiries)
