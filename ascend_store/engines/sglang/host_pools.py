"""Wraps each of SGLang's host pools as a `KVCache`, so that pages are copied without staging."""

import ctypes
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec
from ascend_store.worker.kv_cache import KVCache
from ascend_store.worker.tensor_layout import LayerShard, ShardedAxis

_PLAIN_LAYOUTS = ("layer_first", "page_first", "page_first_direct", "page_head")
"""SGLang's memory layouts for a host pool in which each head's offset within a page is known. Only
pages in these layouts can be split by head, for a server with another TP size.
"""


class Ranks(NamedTuple):
    """The ranks that divide a page among them: the tensor-parallel ranks of one pipeline stage."""

    own_rank: int
    location_ids: tuple[str, ...]
    """For each rank, an id of the node that it uses. Ranks that use the same node have equal ids.
    """
    stage: str
    """A description of the pipeline stage, which identifies the layers that these ranks hold. It is
    empty without pipeline parallelism, where they hold all layers.
    """
    is_replicated: bool
    """Whether all ranks hold the same KV, as with MLA. SGLang then saves only on the first rank."""
    num_heads: int
    """The model's total number of KV heads, or 0 if pages cannot be split by head for another TP
    size.
    """


class HostPool:
    """One of SGLang's host pools, such as `kv`, `swa` or `mamba`, on one rank.

    Each host pool has its own pages and keys, since SGLang stores and looks up each separately.
    """

    def __init__(
        self, name: str, pool: Any, spec: CacheSpec, ranks: Ranks, copy_threads: int
    ) -> None:
        self.name, self._pool = name, pool  # keeps the cache's memory alive
        self._num_pages = pool.size // pool.page_size
        try:
            shard = _layer_shard(name, pool, _spans(pool, self._num_pages), ranks)
        except (NotImplementedError, AttributeError, ValueError) as error:
            raise UnsupportedError(
                f"the pool cannot store SGLang's {name} pool, a {type(pool).__name__} in the "
                f"layout {pool.layout}: {error}"
            ) from None
        layer_name = (
            f"{name} {type(pool).__name__} {pool.layout} {pool.dtype} {pool.storage_format_tag}"
        )
        self.cache = KVCache([{layer_name: shard}], [self._num_pages], copy_threads)
        layer = self.cache.layout.layers[0][layer_name]
        layouts = [
            replace(
                self.cache.layout,
                layers=({layer_name: layer._replace(part=rank % layer.num_parts)},),
                node=location_id,
            )
            for rank, location_id in enumerate(ranks.location_ids)
        ]
        self.shards = ShardMap(spec, layouts, ranks.stage)

    def block_ids(self, slots: torch.Tensor, num_pages: int) -> list[int]:
        """Convert SGLang's token slots to the indices of the pages that they fill."""
        size = self._pool.page_size
        first_slots = slots.cpu().numpy()[::size]
        if len(slots) != num_pages * size or (first_slots % size).any() or (first_slots < 0).any():
            raise UnsupportedError(f"{len(slots)} slots are not {num_pages} pages of {self.name}")
        return list((first_slots // size).tolist())


def has_bytes(pool: Any) -> bool:
    """Return whether one of SGLang's host pools holds KV data. This is False for a
    `LogicalHostPool`, such as DeepSeek-V4's main pool, which only hands out slot numbers.
    """
    from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

    return not isinstance(pool, LogicalHostPool)


def _spans(pool: Any, num_pages: int) -> list[torch.Tensor]:
    """Return the host pool's memory as a list of strided `[pages, bytes]` views. A page consists of
    several contiguous byte ranges, and there is one view for each.

    Every kind of host pool can report a page's addresses, but too slowly to do so at each copy.
    """

    def spans_of(page: int) -> list[tuple[int, int]]:
        slots = torch.arange(page * pool.page_size, (page + 1) * pool.page_size)
        return list(zip(*pool.get_page_buffer_meta(slots), strict=True))

    last, spans = num_pages - 1, []
    for (start, size), (second, _), end in zip(
        *map(spans_of, (0, min(1, last), last)), strict=True
    ):
        stride = second - start if last else size
        if stride < size or end != (start + last * stride, size):
            raise ValueError("its pages are not evenly spaced")
        if size:
            memory = (ctypes.c_uint8 * (last * stride + size)).from_address(start)
            flat = torch.frombuffer(memory, dtype=torch.uint8)
            spans.append(flat.as_strided((num_pages, size), (stride, 1)))
    return spans


def _layer_shard(name: str, pool: Any, spans: list[torch.Tensor], ranks: Ranks) -> LayerShard:
    """Describe this rank's shard of the host pool's pages."""
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

    num_ranks = len(ranks.location_ids)
    if ranks.is_replicated and name != "mamba":
        if isinstance(pool, MHATokenToKVPoolHost) and num_ranks > 1:
            raise ValueError("its heads are divided among ranks, but with MLA only one rank saves")
        return LayerShard(spans)
    is_plain = (
        type(pool) is MHATokenToKVPoolHost
        and name in ("kv", "swa")
        and pool.layout in _PLAIN_LAYOUTS
        and pool.storage_format_tag is None  # A tag marks another order of bytes, such as HND.
    )
    total = ranks.num_heads if is_plain else 0
    is_even = total and not max(total, num_ranks) % min(total, num_ranks)
    if not is_even or pool.head_num != max(1, total // num_ranks):
        return LayerShard(spans, ranks.own_rank, num_ranks)
    # Describe the head axis, so that a server with another TP size can load its own heads.
    width = pool.head_num * pool.head_dim * pool.dtype.itemsize
    if pool.layout == "page_head":
        width = spans[0].shape[1]
    rows = [torch.unflatten(span, 1, (-1, width)) for span in spans]
    return LayerShard(
        rows, ranks.own_rank, num_ranks, [ShardedAxis(2, ((width, total),))] * len(rows)
    )
