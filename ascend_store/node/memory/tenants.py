"""Each tenant's quota, its memory usage, and the eviction order of its pages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ascend_store.node.eviction import TenantEvictor
from ascend_store.node.memory.index import Rows
from ascend_store.rules.model import RuleObserver, Rules

MAX_TENANTS = 128
"""The most tenants that can have pages on one node. Each needs its own arrays for LRU."""


@dataclass(eq=False, slots=True)
class Tenant:
    """One tenant's quota and usage on this node."""

    number: int
    name: str
    evictor: TenantEvictor
    """The eviction order of the tenant's pages that are not retained."""
    max_bytes: int = 0
    reserved_bytes: int = 0
    """While the tenant uses no more bytes than this, other tenants cannot evict its pages."""
    used_bytes: int = 0
    retained_bytes: int = 0


class TenantTable(RuleObserver):
    """The tenants of this node, by name and by number. It follows changes to their quotas."""

    def __init__(
        self, capacity_bytes: int, new_evictor: Callable[[], TenantEvictor], rules: Rules
    ) -> None:
        self.by_number: dict[int, Tenant] = {}
        self.num_freezes = 0
        self._capacity_bytes, self._new_evictor, self._rules = capacity_bytes, new_evictor, rules
        self._by_name: dict[str, Tenant] = {}
        self._frozen: list[tuple[Tenant, TenantEvictor]] = []
        self._deferred_changes: list[Callable[[], None]] = []
        """The additions and removals of pages that wait until the evictors are no longer `frozen`.
        All tenants share one ordered list, since a freed row can be reused by another tenant.
        """
        rules.add_observer(self)

    def __iter__(self) -> Iterator[Tenant]:
        return iter(list(self._by_name.values()))

    def get(self, name: str) -> Tenant | None:
        """Return the tenant of this name, creating it if necessary, or None if the table is full.

        A tenant without pages keeps its entry until a new tenant needs that entry.
        """
        if tenant := self._by_name.get(name):
            return tenant
        if (number := len(self._by_name) + 1) > MAX_TENANTS:
            if (empty := next((each for each in self if not each.used_bytes), None)) is None:
                return None
            number = self._by_name.pop(empty.name).number
        tenant = Tenant(number, name, self._new_evictor())
        self._by_name[name] = self.by_number[number] = tenant
        self._read_quota(tenant)
        if self.num_freezes:
            self._freeze(tenant)
        return tenant

    def max_bytes(self, name: str) -> int:
        """Return how much memory a tenant may use: its quota, or else the whole capacity."""
        return min(self._rules.quota(name).max_bytes or self._capacity_bytes, self._capacity_bytes)

    def max_pinned_bytes(self, name: str) -> int:
        """Return the most bytes of this tenant's pages that pins, keeps and holds may retain
        together. Holds may exceed this limit by half.

        The limit is the tenant's quota `max_pinned_bytes`, or by default half of the memory that
        the tenant may use. It is never more than the tenant may use, or than half of the node's
        memory.
        """
        quota, max_bytes = self._rules.quota(name), self.max_bytes(name)
        wanted = quota.max_pinned_bytes if quota.max_pinned_bytes is not None else max_bytes // 2
        return min(wanted, max_bytes, self._capacity_bytes // 2)

    @contextmanager
    def frozen(self) -> Iterator[list[TenantEvictor]]:
        """Yield every tenant's evictor, and keep its eviction order unchanged inside the `with`
        block, so that the caller can iterate over the pages in slices while the node serves engines
        in between.

        Nothing is evicted inside the block. Additions of pages to the evictors, and removals from
        them, are deferred until every such block has ended.
        """
        if not self.num_freezes:
            for tenant in self:
                self._freeze(tenant)
        self.num_freezes += 1
        try:
            yield [evictor for _, evictor in self._frozen]
        finally:
            self.num_freezes -= 1
            if not self.num_freezes:
                for tenant, evictor in self._frozen:
                    tenant.evictor = evictor
                for change in self._deferred_changes:
                    change()
                self._frozen, self._deferred_changes = [], []

    def _freeze(self, tenant: Tenant) -> None:
        self._frozen.append((tenant, tenant.evictor))
        tenant.evictor = _FrozenEvictor(tenant.evictor, self._deferred_changes)

    def on_quota_changed(self, tenant: str) -> None:
        if tenant in self._by_name:
            self._read_quota(self._by_name[tenant])

    def _read_quota(self, tenant: Tenant) -> None:
        tenant.max_bytes = self.max_bytes(tenant.name)
        tenant.reserved_bytes = self._rules.quota(tenant.name).reserved_bytes


class _FrozenEvictor:
    """Replaces a tenant's evictor while `TenantTable.frozen` keeps the real one unchanged.

    It defers additions and removals of pages, ignores hits, and offers no page for eviction.
    """

    def __init__(self, evictor: TenantEvictor, changes: list[Callable[[], None]]) -> None:
        self.evictor, self._deferred_changes = evictor, changes

    def add(self, row: int, parent: int) -> None:
        self._deferred_changes.append(partial(self.evictor.add, row, parent))

    def use(self, rows: Rows) -> None:
        pass

    def remove(self, row: int) -> None:
        self._deferred_changes.append(partial(self.evictor.remove, row))

    def victims(self, parent: int) -> Iterator[int]:
        return iter(())
