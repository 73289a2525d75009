"""Pages to a backend's values and back: a value is one shard, sealed with its header.

Each function is about those shards that have a size in `shape`, and gives a `Result` for each page.
"""

import time
from collections.abc import Sequence

from ascend_store.core import shard_format
from ascend_store.core.backend import Backend, Item, Result
from ascend_store.core.errors import StoreError
from ascend_store.core.pages import KEY_BYTES, Shape
from ascend_store.core.shard_format import HEADER_BYTES, ShardId

GET_BYTES, PUT_BYTES = 16 << 20, 32 << 20
"""In one call. Each has a fixed cost, but a copy to the device cannot start until its get ends."""
_PAUSES_WHEN_FULL_S = (0.05, 0.2, 0.5)
"""A store may evict only after it has refused a write."""


def exists(backend: Backend, keys: bytes, shape: Shape) -> bytes:
    """Most keys of a lookup are absent, and one shard is enough to show that."""

    def ask(pages: list[bytes], shards: list[int]) -> bytes:
        results = backend.exists(
            [shard_format.name(key, i, shape.layout) for key in pages for i in shards]
        )
        if Result.FAILED in results:
            raise StoreError("it cannot tell which keys it has")
        return _by_page(results, len(shards))

    pages, shards = _split(keys), _shards(shape)
    first = ask(pages, shards[:1])
    if len(shards) == 1:
        return first
    begun = [key for key, result in zip(pages, first, strict=True) if result == Result.OK]
    rest = iter(ask(begun, shards[1:]))
    return bytes(next(rest) if result == Result.OK else result for result in first)


def put(backend: Backend, keys: bytes, shape: Shape, addresses: Sequence[int]) -> bytes:
    items, ids = _values(keys, shape, addresses)
    for item, identity in zip(items, ids, strict=True):
        shard_format.seal(item.view(), identity)
    results = backend.put(items)
    for pause_s in _PAUSES_WHEN_FULL_S:
        if refused := [i for i, result in enumerate(results) if result is Result.FULL]:
            time.sleep(pause_s)
            for i, result in zip(refused, backend.put([items[i] for i in refused]), strict=True):
                results[i] = result
    return _by_page(results, len(_shards(shape)))


def get(
    backend: Backend, keys: bytes, shape: Shape, addresses: Sequence[int], unlist: bool = False
) -> bytes:
    """`WRONG_SIZE` stands for any value that is not intact.

    A store may list a key whose value it has lost. With `unlist`, such a key is removed too.
    """
    items, ids = _values(keys, shape, addresses)
    views = [item.view() for item in items]
    for view in views:  # or a get that wrote nothing could pass on what was there before
        view[:HEADER_BYTES] = bytes(HEADER_BYTES)
    results = [
        Result.WRONG_SIZE
        if result is Result.OK and not shard_format.is_intact(view, identity)
        else result
        for result, view, identity in zip(backend.get_into(items), views, ids, strict=True)
    ]
    # Most stores keep the first value of a key, so a bad one would block the good one for ever.
    bad = (Result.WRONG_SIZE, Result.MISSING) if unlist else (Result.WRONG_SIZE,)
    backend.remove([item.key for item, result in zip(items, results, strict=True) if result in bad])
    return _by_page(results, len(_shards(shape)))


def is_tainted(backend: Backend, result: int) -> bool:
    """Whether the library might yet write to a page whose get ended so."""
    return backend.writes_late and result > Result.MISSING


def _values(
    keys: bytes, shape: Shape, addresses: Sequence[int]
) -> tuple[list[Item], list[ShardId]]:
    sizes, layout, _ = shape
    pages, offsets = _split(keys), {shard: shape.offset(shard) for shard in _shards(shape)}
    items = [
        Item(shard_format.name(key, shard, layout), address + offset, sizes[shard])
        for key, address in zip(pages, addresses, strict=True)
        for shard, offset in offsets.items()
    ]
    return items, [ShardId(key, shard, len(sizes), layout) for key in pages for shard in offsets]


def _split(keys: bytes) -> list[bytes]:
    return [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]


def _shards(shape: Shape) -> list[int]:
    return [shard for shard, size in enumerate(shape.sizes) if size]


def _by_page(results: Sequence[Result], num_shards: int) -> bytes:
    return bytes(max(results[at : at + num_shards]) for at in range(0, len(results), num_shards))
