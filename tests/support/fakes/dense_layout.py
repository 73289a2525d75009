"""The cache spec and the layout entry of a model with one full-attention layer."""

from ascend_store.core.layouts import LayerPart, RankLayout
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec, Group, Kind

SPEC = CacheSpec((Group(Kind.FULL, 32),), 16)
LAYOUT_ENTRY = ShardMap(SPEC, [RankLayout(({"layer": LayerPart("form", 64)},))]).layout_entry
