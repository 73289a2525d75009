"""The memory tier's entry point: lookups, listings and the operator's changes. It does no I/O."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.pages import PageOwner, PageRun
from ascend_store.core.reasons import Reason
from ascend_store.node.eviction import LookupAccess, LruPolicy, MakeEviction
from ascend_store.node.memory.index import NONE, Keys, Rows, unpack
from ascend_store.node.memory.leases import NO_ROWS, ClientLeases, LeasedMemory
from ascend_store.node.memory.page_classes import MemoryUsage, PageClass
from ascend_store.node.memory.page_store import PageStore
from ascend_store.node.memory.reaper import (
    DEFAULT_REAPER_INTERVALS,
    Reaper,
    ReaperIntervals,
    best_first,
)
from ascend_store.node.memory.retention import rows_of
from ascend_store.node.memory.seen_prefixes import NUM_PREFIX_TAGS, SeenPrefixFilter
from ascend_store.node.memory.shapes import layout_index
from ascend_store.node.plugins import Plugins
from ascend_store.protocol import wire
from ascend_store.rules.model import Rules

__all__ = ["ClientLeases", "EvictionResult", "MemoryMatch", "MemoryTier", "short_page_positions"]


class EvictionResult(NamedTuple):
    """How many pages and bytes `MemoryTier.evict` removed, and how many it spared as retained."""

    pages: int
    size_bytes: int
    retained_pages: int


class StoredPage(NamedTuple):
    """The description of one page in memory, for the admin API's list of pages."""

    key: bytes
    parent: bytes
    owner: PageOwner
    size_bytes: int
    stored_at: float
    is_retained: bool


class MemoryMatch(NamedTuple):
    """Which of a lookup's pages are in memory: the reply, and each page's row in the index.

    A row is `NONE` for a missing page. The rows are valid until the memory next changes.
    """

    result: wire.LookupResult
    page_rows: Rows
    short_page_rows: Rows
    checkpoint_rows: Rows


class MemoryTier(LeasedMemory):
    """The pages in the node's shared memory. `LeasedMemory` has the methods for saves and loads."""

    def __init__(
        self,
        capacity_bytes: int,
        eviction: MakeEviction = LruPolicy,
        rules: Rules | None = None,
        plugins: Plugins | None = None,
        *,
        num_prefix_tags: int = NUM_PREFIX_TAGS,
        reaper_intervals: ReaperIntervals = DEFAULT_REAPER_INTERVALS,
    ) -> None:
        rules, plugins = rules or Rules(), plugins or Plugins(reraises=True)
        store = PageStore(capacity_bytes, eviction, rules, plugins)
        super().__init__(store)
        self.max_pages = store.index.max_pages
        self.seen_prefixes = SeenPrefixFilter(num_prefix_tags)
        self.reaper = Reaper(store, self.retention, reaper_intervals)
        self._fork_detection = plugins.guards["fork_detection"]
        rules.add_observer(plugins.observers)

    @property
    def num_pages(self) -> int:
        return self.store.num_present

    @property
    def used_bytes(self) -> int:
        return self.store.allocator.used_bytes

    @property
    def retained_bytes(self) -> int:
        return self.store.retained_bytes

    @property
    def high_water(self) -> int:
        """The highest offset in the shared memory up to which a page has ever been allocated."""
        return self.store.high_water

    def usage(self) -> dict[PageOwner, MemoryUsage]:
        """Return each owner's memory usage. The cost does not grow with the number of pages."""
        return self.store.classes.usage()

    # Finding pages

    def match(self, request: wire.LookupRequest) -> MemoryMatch:
        """Return which of a lookup's pages are in memory, without marking any as used."""
        keys, keys_per_page = unpack(request.prefix), request.keys_per_page
        pages = self.find(keys[keys_per_page - 1 :: keys_per_page])
        short_positions = short_page_positions(pages != NONE, keys_per_page, len(keys))
        short_pages = self.find(keys[short_positions])
        checkpoints = self.find(unpack(request.checkpoints))
        prefix = np.zeros(len(keys), np.int32)
        prefix[keys_per_page - 1 :: keys_per_page], prefix[short_positions] = pages, short_pages

        found = wire.LookupResult(
            id=request.id,
            prefix=(prefix != NONE).tobytes(),
            checkpoints=(checkpoints != NONE).tobytes(),
            num_seen=self._fork_detection.call(self.seen_prefixes.num_seen, keys, keys_per_page)
            or 0,
        )
        if not self.store.classes.all_have_layout(request.layout_entry.layout):
            layouts = [request.layout_entry.layout]
            numbers = self.layouts(np.concatenate([prefix, checkpoints]), layouts)
            found.layouts = layouts[1:]
            found.layout_indices = numbers.tobytes() if found.layouts else b""
        return MemoryMatch(found, pages, short_pages, checkpoints)

    def touch(self, request: wire.LookupRequest, match: MemoryMatch) -> Rows:
        """Record a lookup whose pages `match` has found: report it to the eviction policy, and mark
        the found pages as used. Of the short pages and of the checkpoints, only the last is marked.
        Return the rows of the marked pages.

        A refresh is no reuse, so it only marks the pages.
        """
        _, pages, short_pages, checkpoints = match
        keys = unpack(request.prefix)
        # Refresh only the last short page and checkpoint, so that those of earlier turns age out.
        last = [rows[rows != NONE][-1:] for rows in (short_pages, checkpoints)]
        used = np.concatenate([pages[pages != NONE], *last])
        if len(set(used.tolist())) < len(used):
            raise wire.ProtocolError("a chain in which a key comes twice")
        access = LookupAccess(
            keys=keys,
            keys_per_page=request.keys_per_page,
            checkpoints=unpack(request.checkpoints),
            has_prefix=request.has_prefix,
            page_rows=pages,
            checkpoint_rows=checkpoints,
            short_rows=last[0],
            request_id=request.request_id,
            num_tokens=request.num_tokens,
        )
        if not request.is_refresh:
            self._fork_detection.call(self.seen_prefixes.record, keys)
            self.eviction.on_lookup(access)
        self.eviction.on_read_expected(used)
        self.store.use(used)
        return used

    def lookup(self, request: wire.LookupRequest) -> wire.LookupResult:
        """Return which of a lookup's pages are in memory, and mark those pages as used.

        This combines `match` and `touch` for callers that use the memory tier without a `Node`,
        such as the replay of a trace. A node calls the two separately.
        """
        match = self.match(request)
        self.touch(request, match)
        return match.result

    def use(self, rows: Rows) -> None:
        """Mark these pages as used, and report them to the eviction policy as if a lookup had found
        them. Call this for a load whose lookup was not answered from this node's memory, such as
        one that went to another node.
        """
        rows = np.fromiter(dict.fromkeys(rows.tolist()), np.int32)
        keys = self._index.keys(rows)
        access = LookupAccess(
            keys=keys,
            keys_per_page=1,
            checkpoints=keys[:0],
            has_prefix=True,
            page_rows=rows,
            checkpoint_rows=NO_ROWS,
            short_rows=NO_ROWS,
        )
        self.eviction.on_lookup(access)
        self.store.use(rows)

    def layouts(self, rows: Rows, known: list[bytes]) -> NDArray[np.uint8]:
        """Return the layout of the page in each row, as an index into the list `known`. The index
        is 0 where the row is `NONE`.

        Layouts that are not in `known` yet are appended to it.
        """
        indices, at = np.zeros(len(rows), np.uint8), np.flatnonzero(rows)
        numbers = self._index.class_number[rows[at]]
        for number in set(numbers.tolist()):
            if layout_number := layout_index(known, self.store.classes[number].shape.layout):
                indices[at[numbers == number]] = layout_number
        return indices

    def offsets(self, rows: Rows) -> NDArray[np.int64]:
        """Return the offset of each page in the shared memory."""
        return self._index.offset[rows]

    def stored_at(self, rows: Rows) -> NDArray[np.float64]:
        """Return when an engine saved each page, in Unix seconds."""
        return self._index.stored_at[rows]

    def parents(self, rows: Rows) -> bytes:
        """Return the packed key of each page's parent, with zeros for the head of a chain."""
        return self._index.parents(rows).tobytes()

    def pages(self, rows: Rows) -> Iterator[PageRun]:
        """Yield the keys, shape and owner of the pages in these rows, as `PageRun`s in order.

        Unlike a row, a `PageRun` still names the same pages after they have been dropped.
        """
        for run, page_class in self.store.runs(rows):
            yield PageRun(
                self.store.keys(run, page_class).tobytes(),
                b"",
                page_class.shape,
                b"",
                page_class.owner,
            )

    def describe(self, rows: Rows) -> Iterator[StoredPage]:
        """Yield the key, parent, owner, size, save time and retention of each of these pages.

        This node must have all shards of each page.
        """
        index = self._index
        keys, parents = index.keys(rows), index.parents(rows)
        for row, key, parent in zip(rows.tolist(), keys, parents, strict=True):
            page_class = self.store.class_of(row)
            yield StoredPage(
                key=key.tobytes(),
                parent=parent.tobytes(),
                owner=page_class.owner,
                size_bytes=page_class.size_bytes,
                stored_at=index.stored_at.item(row),
                is_retained=not index.ranked_by.item(row),
            )

    def scan(
        self, is_wanted: Callable[[PageClass], bool], start: int, limit: int
    ) -> tuple[Rows, int]:
        """Do one step of a scan through the index. Return the rows of up to `limit` completely
        written pages whose class satisfies `is_wanted`, and the `start` to pass to the next call.

        Begin with a `start` of 1. The scan is over when the returned `start` is `NONE`. One call
        looks at a bounded number of rows, so it may return no page although more follow.
        """

        def test(rows: slice) -> NDArray[np.bool_]:
            numbers = self._index.class_number[rows] * self._index.is_present[rows]
            wanted = np.bincount(numbers, minlength=1).astype(np.bool_)
            for number in np.flatnonzero(wanted).tolist():
                wanted[number] = number and is_wanted(self.store.classes[number])
            return wanted.take(numbers)

        return self.store.scan(test, start, limit)

    def find_with_parts(self, keys: bytes) -> Rows:
        """Return the rows of the pages in memory that have these concatenated keys.

        This includes pages whose other shards are on other nodes.
        """
        return rows_of(self.store, keys)

    def best_first(self, size_bytes: int) -> Iterator[Rows]:
        """Yield the rows of the most valuable pages in memory, best first, up to a total of
        `size_bytes`. They come in batches, which may be empty, so that the caller can do other work
        in between. `reaper.best_first` has the details.
        """
        return best_first(self.store, size_bytes)

    # The operator's changes

    def can_retain(self, tenant: str, pages: Iterable[tuple[bytes, int]]) -> bool:
        """Return whether these pages could be exempted from eviction in addition to those that
        already are, without exceeding the tenant's or the node's limit on retained memory.

        Each item of `pages` is a pair: concatenated page keys, and the size in bytes of each of
        those pages.
        """
        needed = 0
        for keys, size_bytes in pages:
            rows = self.find(unpack(keys))
            is_new = (rows == NONE) | (self._index.ranked_by[rows] != 0)
            needed += size_bytes * int(is_new.sum())
        return (owner := self.store.tenants.get(tenant)) is not None and (
            needed <= min(self.retention.room(owner, self.max_pinned_bytes(tenant)))
        )

    def displaceable_bytes(self) -> Counter[str]:
        """Return, for each tenant, the total size of the pages that a keep or a hold retains and no
        pin does. A new pin may displace these pages when the limit on retained memory is reached.
        """
        return self.retention.displaceable_bytes

    def demote_conversation(
        self, keys: Keys, keys_per_page: int, checkpoints: Keys, num_shared: int
    ) -> None:
        """Make an ended conversation's pages the next to be evicted.

        The pages of the first `num_shared` keys belong to other conversations too, and are spared.
        """
        pages, num_pages = keys[keys_per_page - 1 :: keys_per_page], num_shared // keys_per_page
        self.eviction.on_conversation_ended(pages, num_pages)
        is_short = np.arange(num_shared + 1, len(keys) + 1) % keys_per_page != 0
        own = [pages[num_pages:], keys[num_shared:][is_short], checkpoints[num_shared:]]
        rows = np.fromiter(dict.fromkeys(self.find(np.concatenate(own)).tolist()), np.int32)
        rows = rows[self._index.ranked_by[rows] != 0]
        self._index.used_at[rows] = 0  # Tenants are compared by their next victim's last use.
        for run, page_class in self.store.runs(rows):
            self.eviction.demote(page_class.tenant.evictor, run)

    def max_pinned_bytes(self, tenant: str) -> int:
        """Return the limit on the bytes that one tenant's pins, keeps and holds retain together."""
        return self.store.tenants.max_pinned_bytes(tenant)

    @property
    def max_total_retained_bytes(self) -> int:
        """The limit on the bytes that the pins and keeps of all tenants retain together."""
        return self.store.budget.max_retained_bytes

    def max_tenant_bytes(self, tenant: str) -> int:
        """Return how much of the memory a tenant may use."""
        return self.store.tenants.max_bytes(tenant)

    def room_for_pins(self, tenant: str) -> int:
        """Return how many more bytes a tenant's pins could take, by displacing keeps and holds."""
        displaceable, budget = self.retention.displaceable_bytes, self.store.budget
        retained = sum(each.retained_bytes for each in self.store.tenants if each.name == tenant)
        own = self.max_pinned_bytes(tenant) - retained + displaceable[tenant]
        common = min(budget.max_retained_bytes - self.retained_bytes, budget.free_bytes)
        return min(own, common + displaceable.total())

    def evict(self, rows: Rows) -> EvictionResult:
        """Evict those of these pages that are present and not retained.

        Pass at most `SLICE_PAGES` rows at a time, so that lookups are not delayed.
        """
        rows = np.fromiter(set(rows[self._index.is_present[rows]].tolist()), np.int32)
        victims = rows[self._index.ranked_by[rows] != 0].tolist()
        size_bytes = sum(self.store.class_of(row).size_bytes for row in victims)
        for row in victims:
            self.store.drop(row, Reason.EVICTED)
        self.store.flush()
        return EvictionResult(len(victims), size_bytes, len(rows) - len(victims))

    def discard(self, rows: Rows) -> bool:
        """Remove these pages from memory without notifying the node's observers, so that no miss
        reason is recorded for them.

        A page that is still being written is kept. Return whether all pages were removed.
        """
        rows = rows[rows != NONE]
        stays = ~self._index.is_present[rows] & (self._index.refcount[rows] != 0)
        for row in set(rows[~stays].tolist()):
            self.store.drop(row, None)
        return not stays.any()


def short_page_positions(
    has_page: NDArray[np.bool_], keys_per_page: int, num_keys: int
) -> NDArray[np.intp]:
    """Return the positions in a lookup's keys at which a short page could extend a hit.

    `has_page` has, for each full page of the prompt, whether that page is in memory.

    A short page is evicted before its parent. So only the keys just after the end of a run of full
    pages, or at the start of the chain, need a search. With four keys per page:

        position    0 1 2 3   4 5 6 7   8 9 10 11
        has_page       True     False       False
        result                4 5 6
    """
    has_page = np.concatenate([[True], has_page, [False]])
    short_positions = np.flatnonzero(has_page[:-1] > has_page[1:])[:, None] * keys_per_page
    short_positions = (short_positions + np.arange(min(keys_per_page - 1, num_keys))).ravel()
    return short_positions[short_positions < num_keys]
