"""Which shards a page has, and which of them each rank copies. Only this file sees all ranks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import lru_cache
from typing import NamedTuple

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.jobs import ShardPlan
from ascend_store.core.layouts import (
    DIRECT,
    LayerPart,
    LayerRange,
    Layout,
    RankLayout,
    ShardSection,
    decode,
    layer_id,
    parts_to_read,
)
from ascend_store.core.namespace import digest
from ascend_store.core.pages import LayoutCompatKey, LayoutEntry, PageShape
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.core.specs import CacheSpec, Group, Kind


class _Division(NamedTuple):
    num_parts: int
    ranks: tuple[tuple[int, int], ...]
    """A (rank, part index) pair for each rank that has a part of the layer."""


class ShardMap:
    """Decides how one engine's pages are divided into shards, and which rank copies each shard.

    Pages are written in this engine's layout, and read in any with the same `LayoutCompatKey`.
    """

    def __init__(self, spec: CacheSpec, ranks: Sequence[RankLayout], context: str = "") -> None:
        """Derive the layout. `context` describes the context parallelism, if there is any."""
        self.ranks = tuple(ranks)
        self.spans_nodes = len({rank.node for rank in ranks}) > 1
        self._groups = spec.groups
        self._distinct = _distinct(spec)
        self._layers = [
            {layer_id(name): layer for group in rank.layers for name, layer in group.items()}
            for rank in ranks
        ]
        layout = Layout(
            self._layer_ranges(is_checkpoint=False), self._layer_ranges(is_checkpoint=True)
        )
        forms = {
            (name, layer.form)
            for rank in ranks
            for group in rank.layers
            for name, layer in group.items()
        }
        compat_key = LayoutCompatKey(
            digest([group.block_size for group in self._distinct]), context, digest(sorted(forms))
        )
        num_prefix, num_checkpoint = (
            sum(layer_range.num_parts for layer_range in ranges) for ranges in layout
        )
        self.layout_entry = LayoutEntry(layout.encode(), (num_prefix, num_checkpoint), compat_key)
        self.id = digest(compat_key)
        """The digest of the layout's compatibility key. It is mixed into every page key, so that an
        engine finds only pages that it can read.
        """
        self.plan = lru_cache(1024)(self._plan)

    def _layer_ranges(self, is_checkpoint: bool) -> tuple[LayerRange, ...]:
        ranges: dict[_Division, dict[int, list[tuple[bytes, int]]]] = {}
        for i, group in enumerate(self._groups):
            if (group.kind is not Kind.FULL) != is_checkpoint:
                continue
            holders: dict[str, dict[int, LayerPart]] = defaultdict(dict)
            for number, rank in enumerate(self.ranks):
                for name, layer in rank.layers[i].items():
                    holders[name][number] = layer
            for name, held in holders.items():
                division, block_bytes = self._division(name, held)
                sections = ranges.setdefault(division, {})
                sections.setdefault(i, []).append((layer_id(name), block_bytes))
        return tuple(
            LayerRange(
                division.num_parts,
                tuple(
                    ShardSection(self._distinct.index(self._groups[i]), tuple(layers))
                    for i, layers in sections.items()
                ),
            )
            for division, sections in ranges.items()
        )

    def _division(self, name: str, held: dict[int, LayerPart]) -> tuple[_Division, int]:
        """Return how the ranks divide the layer `name`, and the bytes that one part has in a block.

        `held` maps each rank that has the layer to its part. Raise `UnsupportedError` unless the
        ranks are on one pipeline stage, and their parts have the same format and together cover the
        layer. Ranks that have the same part are treated as replicas of each other.
        """
        kinds = {(self.ranks[i].stage, layer._replace(part=0)) for i, layer in held.items()}
        (_, layer), *others = kinds
        if others or {each.part for each in held.values()} != set(range(layer.num_parts)):
            raise UnsupportedError(f"the ranks do not hold {name} in equal parts on one stage")
        ranks = tuple((i, each.part) for i, each in held.items())
        return _Division(layer.num_parts, ranks), layer.block_bytes

    def _plan(self, num_blocks: tuple[int, ...], writer_layout: bytes | None = None) -> ShardPlan:
        """Return which shards each rank copies, for a page with `num_blocks[g]` blocks of group g.

        If `writer_layout` is None, the plan is for a save. Otherwise it is for a load of a page
        that was saved in that encoded layout.
        """
        counts = dict(zip(self._groups, num_blocks, strict=True))
        by_group = tuple(counts[group] for group in self._distinct)
        is_checkpoint = not any(counts[g] for g in self._distinct if g.kind is Kind.FULL)
        layout = self.layout_entry.layout if writer_layout is None else writer_layout
        ranges = decode(layout).ranges(is_checkpoint)
        sizes = _sizes(ranges, by_group)
        on_node: dict[str, set[int]] = defaultdict(set)
        shards = []
        for rank, layers in zip(self.ranks, self._layers, strict=True):
            wanted = set(_shards_with(layers, ranges))
            # Of the ranks that hold the same bytes, the first on each node saves them.
            shards.append(wanted - on_node[rank.node] if writer_layout is None else wanted)
            on_node[rank.node] |= wanted
        spans_nodes = self.spans_nodes
        shapes = {
            node: PageShape(
                tuple(n if i in here else 0 for i, n in enumerate(sizes)), layout, spans_nodes
            )
            for node, here in on_node.items()
        }
        first = self.ranks[0].node
        return ShardPlan(
            tuple(shapes[rank.node] for rank in self.ranks),
            tuple(tuple(sorted(each)) for each in shards),
            by_group,
            is_checkpoint,
            sum(sizes[i] for i in (max(shards, key=len) if first == DIRECT else on_node[first])),
        )


def whole_shape(spec: CacheSpec, layout: bytes, end: int, is_checkpoint: bool) -> PageShape:
    """Return the `PageShape` of the page that ends at token `end`. It has the size of every shard
    in the encoded `layout`, not only of the shards that one node stores.
    """
    num_tokens = (end - 1) % spec.page_tokens + 1
    by_group = [
        len(group.blocks_to_resume(end if is_checkpoint else num_tokens))
        for group in _distinct(spec)
    ]
    return PageShape(_sizes(decode(layout).ranges(is_checkpoint), by_group), layout)


def _distinct(spec: CacheSpec) -> list[Group]:
    return sorted(set(spec.groups), key=astuple)


def _sizes(ranges: Sequence[LayerRange], by_group: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        HEADER_BYTES + sum(by_group[s.group] * s.block_bytes for s in layer_range.sections)
        for layer_range in ranges
        for _ in range(layer_range.num_parts)
    )


def _shards_with(layers: dict[bytes, LayerPart], ranges: Sequence[LayerRange]) -> Iterator[int]:
    first = 0
    for layer_range in ranges:
        held = {
            layers[i] for section in layer_range.sections for i, _ in section.layers if i in layers
        }
        for layer in held:
            yield from (first + part for part in parts_to_read(layer, layer_range.num_parts))
        first += layer_range.num_parts
