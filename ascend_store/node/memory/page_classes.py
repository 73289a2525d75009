"""Interns the properties that many pages share, so that each page stores only a class number."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import PageOwner, PageShape
from ascend_store.node.memory.index import column
from ascend_store.node.memory.tenants import Tenant
from ascend_store.rules.model import ALL, RuleObserver, Rules
from ascend_store.utils.allocator import rounded


class MemoryUsage(NamedTuple):
    """The number and size of the pages in memory that have one `PageOwner`.

    `pages` counts only pages that can hit. `used_bytes` also includes pages that are still being
    written, and dropped pages that are still leased.
    """

    pages: int
    used_bytes: int
    retained_bytes: int


@dataclass(eq=False, slots=True)
class PageClass:
    """The shared properties and the counters of all pages with one shape and one owner."""

    number: int
    shape: PageShape
    owner: PageOwner
    tenant: Tenant
    size_bytes: int
    """The memory that each page takes, after rounding by the allocator."""
    num_rows: int = 0
    num_present: int = 0
    num_retained: int = 0


class PageClassTable(RuleObserver):
    """The page classes in use, by number. A class is all pages with one shape and one owner.

    A class exists for as long as the index has a page of it.
    """

    def __init__(self, max_pages: int, rules: Rules) -> None:
        self.max_age_s: NDArray[np.float64] = column(max_pages + 1, np.float64)
        """The maximum age of each class's pages, by class number, or -inf if it is invalidated."""
        self.max_age_s[0] = inf
        self.expiring: set[int] = set()
        """The numbers of the page classes that have a finite maximum age or are invalidated."""
        self.partial: set[PageClass] = set()
        """The page classes whose pages have some of their shards on other nodes."""
        self._rules = rules
        self._by_number: dict[int, PageClass] = {}
        self._by_name: dict[tuple[PageShape, PageOwner], PageClass] = {}
        self._by_namespace: dict[str, set[PageClass]] = {}
        self._free_numbers: list[int] = []
        self._layouts: Counter[bytes] = Counter()
        rules.add_observer(self)

    def __getitem__(self, number: int) -> PageClass:
        return self._by_number[number]

    def __iter__(self) -> Iterator[PageClass]:
        return iter(self._by_number.values())

    def all_have_layout(self, layout: bytes) -> bool:
        """Return whether every page in memory has this layout."""
        return self._layouts[layout] == len(self._by_number)

    def is_invalidated(self, page_class: PageClass) -> bool:
        return bool(self.max_age_s.item(page_class.number) == -inf)

    def usage(self) -> dict[PageOwner, MemoryUsage]:
        """Return the memory usage of each owner that has pages."""
        usage: dict[PageOwner, MemoryUsage] = {}
        for page_class in self:
            pages, used, retained = usage.get(page_class.owner, (0, 0, 0))
            usage[page_class.owner] = MemoryUsage(
                pages + page_class.num_present,
                used + page_class.num_rows * page_class.size_bytes,
                retained + page_class.num_retained * page_class.size_bytes,
            )
        return usage

    def open(self, shape: PageShape, owner: PageOwner, tenant: Tenant) -> PageClass:
        """Return the class of this shape and owner, creating it if necessary.

        The caller must add a page to a new class at once.
        """
        if (page_class := self._by_name.get((shape, owner))) is None:
            number = self._free_numbers.pop() if self._free_numbers else len(self._by_number) + 1
            page_class = PageClass(number, shape, owner, tenant, rounded(shape.size_bytes))
            self._by_number[number] = self._by_name[shape, owner] = page_class
            self._by_namespace.setdefault(owner.namespace, set()).add(page_class)
            self._layouts[shape.layout] += 1
            if not shape.is_whole:
                self.partial.add(page_class)
            self._set_max_age(page_class, self._rules.max_age_s(owner.namespace))
        return page_class

    def close(self, page_class: PageClass) -> None:
        """Remove a page class whose last page has been freed. Its number will be reused."""
        del self._by_number[page_class.number], self._by_name[page_class.shape, page_class.owner]
        self._by_namespace[namespace := page_class.owner.namespace].remove(page_class)
        if not self._by_namespace[namespace]:
            del self._by_namespace[namespace]
        self._free_numbers.append(page_class.number)
        self.expiring.discard(page_class.number)
        self.partial.discard(page_class)
        self._layouts[page_class.shape.layout] -= 1
        if not self._layouts[page_class.shape.layout]:
            del self._layouts[page_class.shape.layout]

    def on_epoch_changed(self, namespace: str) -> None:
        self._update_max_ages(namespace)

    def on_max_age_changed(self, namespace: str) -> None:
        self._update_max_ages(namespace)

    def _update_max_ages(self, namespace: str) -> None:
        for name in self._by_namespace if namespace == ALL else [namespace]:
            max_age_s = self._rules.max_age_s(name)
            for page_class in self._by_namespace.get(name, ()):
                self._set_max_age(page_class, max_age_s)

    def _set_max_age(self, page_class: PageClass, max_age_s: float) -> None:
        effective_max_age_s = -inf if has_old_epoch(page_class.owner, self._rules) else max_age_s
        self.max_age_s[page_class.number] = effective_max_age_s
        if effective_max_age_s < inf:
            self.expiring.add(page_class.number)
        else:
            self.expiring.discard(page_class.number)


def has_old_epoch(owner: PageOwner, rules: Rules) -> bool:
    """Return whether an invalidation has superseded this owner's epoch."""
    return owner.epoch < rules.epoch(owner.namespace)
