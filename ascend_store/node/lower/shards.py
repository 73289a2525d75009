"""Pages to a backend's values and back: a value is one shard, sealed with its header."""

import time
from collections.abc import Sequence

from ascend_store.core import shard_format
from ascend_store.core.backend import Backend, Item, Result
from ascend_store.core.errors import StoreError
from ascend_store.core.pages import KEY_BYTES
from ascend_store.core.shard_format import HEADER_BYTES, ShardId
from ascend_store.node.lower.messages import Call, Done, Op

_PAUSES_WHEN_FULL_S = (0.05, 0.2, 0.5)
"""A store may evict only after it has refused a write."""


def run(backend: Backend, base_address: int, call: Call) -> Done:
    keys = [call.keys[at : at + KEY_BYTES] for at in range(0, len(call.keys), KEY_BYTES)]
    sizes, layout = call.shape
    shards = [shard for shard, size in enumerate(sizes) if size]
    if call.op is Op.EXISTS:
        return Done(id=call.id, results=_exists(backend, keys, shards, layout))
    starts = [base_address + call.shape.offset(shard) for shard in shards]
    ids = [ShardId(key, shard, len(sizes), layout) for key in keys for shard in shards]
    items = [
        Item(shard_format.name(key, shard, layout), start + offset, sizes[shard])
        for key, offset in zip(keys, call.offsets, strict=True)
        for shard, start in zip(shards, starts, strict=True)
    ]
    results = (_put if call.op is Op.PUT else _get)(backend, items, ids)
    worst = _by_page(results, len(shards))
    tainted = call.op is Op.GET and backend.writes_late and max(worst) > Result.MISSING
    return Done(id=call.id, results=worst, tainted=tainted)


def _exists(backend: Backend, keys: list[bytes], shards: list[int], layout: bytes) -> bytes:
    """Most keys of a lookup are absent, and one shard is enough to show that."""

    def ask(pages: list[bytes], shards: list[int]) -> bytes:
        results = backend.exists(
            [shard_format.name(key, i, layout) for key in pages for i in shards]
        )
        if Result.FAILED in results:
            raise StoreError("it cannot tell which keys it has")
        return _by_page(results, len(shards))

    first = ask(keys, shards[:1])
    if len(shards) == 1:
        return first
    begun = [key for key, result in zip(keys, first, strict=True) if result == Result.OK]
    rest = iter(ask(begun, shards[1:]))
    return bytes(next(rest) if result == Result.OK else result for result in first)


def _put(backend: Backend, items: list[Item], ids: list[ShardId]) -> list[Result]:
    for item, identity in zip(items, ids, strict=True):
        shard_format.seal(item.view(), identity)
    results = backend.put(items)
    for pause_s in _PAUSES_WHEN_FULL_S:
        if refused := [i for i, result in enumerate(results) if result is Result.FULL]:
            time.sleep(pause_s)
            for i, result in zip(refused, backend.put([items[i] for i in refused]), strict=True):
                results[i] = result
    return results


def _get(backend: Backend, items: list[Item], ids: list[ShardId]) -> list[Result]:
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
    backend.remove([i.key for i, r in zip(items, results, strict=True) if r is Result.WRONG_SIZE])
    return results


def _by_page(results: Sequence[Result], num_shards: int) -> bytes:
    return bytes(max(results[at : at + num_shards]) for at in range(0, len(results), num_shards))
