"""Stores and fetches pages as a backend's values. A value is one shard with its header.

The functions cover the shards that have a size in `shape`, and return a `Result` for each page.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from math import inf
from typing import TypeVar

from ascend_store.core import shard_format
from ascend_store.core.backend import Backend, Item, Result
from ascend_store.core.errors import StoreError
from ascend_store.core.pages import KEY_BYTES, PageShape, split_keys
from ascend_store.core.reasons import Reason
from ascend_store.core.shard_format import HEADER_BYTES, ShardId
from ascend_store.storage import layout_directory

T = TypeVar("T")

PROBE = PageShape((4096,), b"probe")
MISS_REASONS = {
    Result.WRONG_SIZE: Reason.CORRUPT,
    Result.PARTIAL: Reason.SHARD_MISSING,
    Result.EXPIRED: Reason.EXPIRED,
}
"""Maps each `Result` that means that a stored page is no longer usable to its miss reason."""
GET_BYTES, PUT_BYTES = 16 << 20, 32 << 20
"""The most bytes that one get, and one put, may move.

Each call has a fixed cost, which favours large calls. Gets are smaller than puts, because the copy
to the device cannot start until the get has ended.
"""
_RETRY_DELAYS_S = (0.05, 0.2, 0.5)
"""The delays before a refused put is retried. Some stores evict only after refusing a write."""


def exists(backend: Backend, keys: bytes, shape: PageShape, peek: bool = False) -> bytes:
    """Return one `Result` byte for each page, which is `OK` if the backend has all of its shards.

    Most keys of a lookup are absent, and one shard is enough to show that. So one query asks the
    backend for each page's first shard, and a second asks for the other shards of the pages found.

    All shards of the first absent page are checked too, because the reason for the miss depends on
    whether that page is `MISSING` or `PARTIAL`. Any later page that lacks its first shard is
    reported as `MISSING`, even if it has other shards.

    With `peek`, the pages keep their position in the store's eviction order.
    """

    def ask(names: list[str]) -> list[Result]:
        results = backend.peek(names) if peek else backend.exists(names)
        if Result.FAILED in results:
            raise StoreError("it failed to report which keys exist")
        return results

    pages = split_keys(keys)
    first_shard, *other_shards = _shards(shape)
    first = ask(_names(pages, [first_shard], shape) + _names(pages[:1], other_shards, shape))
    results = first[: len(pages)]
    if not other_shards or not pages:
        return bytes(results)
    more = [i for i, result in enumerate(results) if i and result is Result.OK]
    if results[0] is Result.OK and Result.MISSING in results:
        more.append(results.index(Result.MISSING))
    rest = first[len(pages) :] + ask(_names([pages[i] for i in more], other_shards, shape))
    for at, i in zip(range(0, len(rest), len(other_shards)), [0, *more], strict=True):
        results[i] = _page_result([results[i], *rest[at : at + len(other_shards)]])
    return bytes(results)


def put(
    backend: Backend,
    keys: bytes,
    shape: PageShape,
    addresses: Sequence[int],
    saved_at: Sequence[float] = (),
    sleep: Callable[[float], None] = time.sleep,
    bounce_addresses: Sequence[int] | None = None,
) -> bytes:
    """Store pages in the backend, and return one `Result` byte for each. `addresses` has each
    page's host address. Each shard's header is first written into the page's memory.

    `saved_at` has the time at which each page was saved, in Unix seconds. The default is now.

    With `bounce_addresses`, each page is copied there, and the library reads that copy.
    """
    originals, ids = _values(keys, shape, addresses)
    items = originals if bounce_addresses is None else _values(keys, shape, bounce_addresses)[0]
    num_shards = len(_shards(shape))
    saved_at = saved_at or [time.time()] * len(addresses)
    for i, (item, original, identity) in enumerate(zip(items, originals, ids, strict=True)):
        source = None if item == original else original.view()
        shard_format.seal(item.view(), identity, saved_at[i // num_shards], source)
    results = backend.put(items)
    for delay_s in _RETRY_DELAYS_S:
        if refused := [i for i, result in enumerate(results) if result is Result.FULL]:
            sleep(delay_s)
            for i, result in zip(refused, backend.put([items[i] for i in refused]), strict=True):
                results[i] = result
    return bytes(map(max, _by_page(results, num_shards)))


def get(
    backend: Backend,
    keys: bytes,
    shape: PageShape,
    addresses: Sequence[int],
    saved_since: float = -inf,
    remove_missing: bool = False,
    bounce_addresses: Sequence[int] | None = None,
) -> tuple[bytes, list[float]]:
    """Fetch pages to these host addresses, and verify their checksums. Return one `Result` byte for
    each page, and the Unix time at which each page was saved.

    A page's time is that of its oldest shard. A value that is damaged in any way is `WRONG_SIZE`.
    Damaged and expired values are removed from the store. A store may also list a key whose value
    it has lost. With `remove_missing`, such a key is removed too.

    With `bounce_addresses`, the library writes each page there, and the page is copied to its own
    address as it is verified. A late write to the bounce address then cannot change it.
    """
    items, ids = _values(keys, shape, addresses)
    num_shards, views = len(_shards(shape)), [item.view() for item in items]
    targets = items if bounce_addresses is None else _values(keys, shape, bounce_addresses)[0]
    # Clear the headers, or a get that wrote nothing could pass the check with the old contents.
    for target in targets:
        target.view()[:HEADER_BYTES] = bytes(HEADER_BYTES)
    results = backend.get_into(targets)
    for i, (item, target) in enumerate(zip(items, targets, strict=True)):
        source = None if target == item else target.view()
        if results[i] is Result.OK and not shard_format.is_intact(views[i], ids[i], source):
            results[i] = Result.WRONG_SIZE
    saved_at = list(map(min, _by_page([shard_format.saved_at(view) for view in views], num_shards)))
    pages = bytes(
        Result.EXPIRED if result is Result.OK and at < saved_since else result
        for result, at in zip(
            map(_page_result, _by_page(results, num_shards)), saved_at, strict=True
        )
    )
    # Most stores keep the first value of a key, so a bad one would block the good one for ever.
    bad = (Result.WRONG_SIZE, Result.MISSING) if remove_missing else (Result.WRONG_SIZE,)
    backend.remove(
        [
            item.key
            for i, item in enumerate(items)
            if results[i] in bad or pages[i // num_shards] == Result.EXPIRED
        ]
    )
    return pages, saved_at


def remove(backend: Backend, keys: bytes, shape: PageShape) -> bytes:
    """Remove all shards of these pages from the backend, and return one `Result` byte for each
    page.
    """
    shards = _shards(shape)
    results = backend.remove(_names(split_keys(keys), shards, shape))
    return bytes(map(max, _by_page(results, len(shards))))


def round_trip(backend: Backend, address: int) -> tuple[Result, str]:
    """Test the backend by putting, getting, comparing and removing a random value. `address` is
    registered memory of `PROBE.size_bytes` for that value.

    Return the result, and a description of what failed, which is empty on success.
    """
    # The key is new each time, since a store may skip the put of a key that failed before.
    key = secrets.token_bytes(KEY_BYTES)
    value, size = Item("", address, PROBE.size_bytes).view(), PROBE.size_bytes - HEADER_BYTES
    value[HEADER_BYTES:] = sent = secrets.token_bytes(size)
    if (result := Result(put(backend, key, PROBE, [address])[0])) is not Result.OK:
        why = (backend.refusal or "it has no room") if result is Result.FULL else "the put failed"
        return result, f"it refused a test value: {why}"
    value[HEADER_BYTES:] = bytes(size)
    result = Result(get(backend, key, PROBE, [address])[0][0])
    if result is Result.OK and value[HEADER_BYTES:] != sent:
        result = Result.WRONG_SIZE
    is_removed = remove(backend, key, PROBE)[0] == Result.OK
    if result is not Result.OK:
        how = {Result.MISSING: "lost it", Result.WRONG_SIZE: "returned different bytes"}
        return result, f"it accepted a test value, but {how.get(result, 'the get failed')}"
    return result, "" if is_removed else "it failed to remove a test value"


def is_tainted(backend: Backend, result: int) -> bool:
    """Return whether the backend's client library may still write to the memory of a page whose get
    ended with this `Result`. Such memory must not be reused for another page.
    """
    return backend.writes_late and Result.MISSING < result <= Result.FAILED


def page_key(name: str) -> bytes | None:
    """Return the page key in a shard's name, or None if the value is not a shard of a page."""
    return shard_format.key_in(name, exclude=(PROBE.layout, layout_directory.LAYOUT))


def _values(
    keys: bytes, shape: PageShape, addresses: Sequence[int]
) -> tuple[list[Item], list[ShardId]]:
    sizes, layout, _ = shape
    pages, offsets = split_keys(keys), {shard: shape.offset(shard) for shard in _shards(shape)}
    items = [
        Item(shard_format.name(key, shard, layout), address + offset, sizes[shard])
        for key, address in zip(pages, addresses, strict=True)
        for shard, offset in offsets.items()
    ]
    return items, [ShardId(key, shard, len(sizes), layout) for key in pages for shard in offsets]


def _shards(shape: PageShape) -> list[int]:
    return [shard for shard, size in enumerate(shape.sizes) if size]


def _names(pages: list[bytes], shards: list[int], shape: PageShape) -> list[str]:
    return [shard_format.name(key, shard, shape.layout) for key in pages for shard in shards]


def _by_page(per_shard: list[T], num_shards: int) -> list[list[T]]:
    return [per_shard[at : at + num_shards] for at in range(0, len(per_shard), num_shards)]


def _page_result(results: list[Result]) -> Result:
    """Combine the results of a page's shards into the page's result. That is the worst of them,
    except that it is `PARTIAL` if some shards are `OK` and the rest are `MISSING`.
    """
    worst = max(results)
    return Result.PARTIAL if worst is Result.MISSING and Result.OK in results else worst
