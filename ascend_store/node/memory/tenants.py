"""Each tenant's quota, its use of the memory, and the ranking of its own pages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ascend_store.node.eviction import TenantEvictor
from ascend_store.node.memory.index import Rows
from ascend_store.rules.model import RuleObserver, Rules

MAX_TENANTS = 128
"""With pages in one node. Under LRU each has columns of its own."""


@dataclass(eq=False, slots=True)
class Tenant:
    number: int
    name: str
    evictor: TenantEvictor
    """Of its pages that are not pinned."""
    max_bytes: int = 0
    reserved_bytes: int = 0
    used_bytes: int = 0
    pinned_bytes: int = 0


class TenantTable(RuleObserver):
    def __init__(
        self, capacity_bytes: int, new_policy: Callable[[], TenantEvictor], rules: Rules
    ) -> None:
        self.by_number: dict[int, Tenant] = {}
        self.num_freezes = 0
        self._capacity_bytes, self._new_policy, self._rules = capacity_bytes, new_policy, rules
        self._by_name: dict[str, Tenant] = {}
        self._frozen: list[tuple[Tenant, TenantEvictor]] = []
        self._changes: list[Callable[[], None]] = []
        """To the frozen policies, in one order: a row may pass from one tenant to another."""
        rules.add_observer(self)

    def __iter__(self) -> Iterator[Tenant]:
        return iter(list(self._by_name.values()))

    def get(self, name: str) -> Tenant | None:
        """None if there is no place for another. An empty one keeps its own until it is needed."""
        if tenant := self._by_name.get(name):
            return tenant
        if (number := len(self._by_name) + 1) > MAX_TENANTS:
            if (empty := next((each for each in self if not each.used_bytes), None)) is None:
                return None
            number = self._by_name.pop(empty.name).number
        tenant = Tenant(number, name, self._new_policy())
        self._by_name[name] = self.by_number[number] = tenant
        self._read_quota(tenant)
        if self.num_freezes:
            self._freeze(tenant)
        return tenant

    def max_bytes(self, name: str) -> int:
        return min(self._rules.quota(name).max_bytes or self._capacity_bytes, self._capacity_bytes)

    def max_pinned_bytes(self, name: str) -> int:
        quota, max_bytes = self._rules.quota(name), self.max_bytes(name)
        wanted = quota.max_pinned_bytes if quota.max_pinned_bytes is not None else max_bytes // 2
        return min(wanted, max_bytes, self._capacity_bytes // 2)

    @contextmanager
    def frozen(self) -> Iterator[list[TenantEvictor]]:
        """Gives the policies, which stay as they are, so that they can be walked in slices."""
        if not self.num_freezes:
            for tenant in self:
                self._freeze(tenant)
        self.num_freezes += 1
        try:
            yield [policy for _, policy in self._frozen]
        finally:
            self.num_freezes -= 1
            if not self.num_freezes:
                for tenant, policy in self._frozen:
                    tenant.evictor = policy
                for change in self._changes:
                    change()
                self._frozen, self._changes = [], []

    def _freeze(self, tenant: Tenant) -> None:
        self._frozen.append((tenant, tenant.evictor))
        tenant.evictor = _Deferred(tenant.evictor, self._changes)

    def on_quota_changed(self, tenant: str) -> None:
        if tenant in self._by_name:
            self._read_quota(self._by_name[tenant])

    def _read_quota(self, tenant: Tenant) -> None:
        tenant.max_bytes = self.max_bytes(tenant.name)
        tenant.reserved_bytes = self._rules.quota(tenant.name).reserved_bytes


class _Deferred:
    """Stands in for a frozen policy. It offers no victims, and lets uses pass unnoticed."""

    def __init__(self, policy: TenantEvictor, changes: list[Callable[[], None]]) -> None:
        self.policy, self._changes = policy, changes

    def add(self, row: int, parent: int) -> None:
        self._changes.append(partial(self.policy.add, row, parent))

    def use(self, rows: Rows) -> None:
        pass

    def remove(self, row: int) -> None:
        self._changes.append(partial(self.policy.remove, row))

    def victims(self, parent: int) -> Iterator[int]:
        return iter(())
