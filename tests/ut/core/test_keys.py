import hashlib
from dataclasses import replace

import pytest

from ascend_store import Group, Kind
from ascend_store.core.hit_rule import Hit
from ascend_store.core.keys import HashChain, KeyScope
from ascend_store.core.layouts import LayerPart, RankLayout
from ascend_store.core.lookup import LookupResult
from ascend_store.core.namespace import Namespace
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec

FULL, WINDOW = Group(Kind.FULL, 16), Group(Kind.WINDOW, 16, 65)
SPEC = CacheSpec((FULL, WINDOW), 16)
SHARDS = ShardMap(
    SPEC,
    [
        RankLayout(({"a": LayerPart("x", 100)}, {"b": LayerPart("y", 10)})),
        RankLayout(({"c": LayerPart("x", 200)}, {}), stage=1),
    ],
)
HASHES = [hashlib.sha256(bytes([i])).digest() for i in range(40)]


def test_keys_match_the_golden_vectors():
    """If this test fails, engines of two releases no longer share pages."""
    namespace = Namespace.of(SPEC, "team", weights="w", dtype="bf16")
    chain = HashChain(SPEC, SHARDS, KeyScope(namespace, SHARDS.id, "adapter"), HASHES)
    assert namespace.id == "351280b77c28b0f2022e3ce96c2947f5"
    assert SHARDS.id == "aa198012d836900f56d2a1f1b46f6eef"
    assert chain.keys(chain.scope.prefix, 0, 128, 128).hex() == "c2a26b7925017cddd0732f28f8c4aaa5"
    assert (
        chain.keys(chain.scope.checkpoint, 0, 128, 128).hex() == "e389a4813d49569e9ba1c8d5cbb37ef2"
    )


def test_the_namespace_ignores_how_groups_are_numbered_and_split():
    split = CacheSpec((WINDOW, FULL, WINDOW), 16)
    assert Namespace.of(split, "").id == Namespace.of(SPEC, "").id


def test_every_part_of_a_scope_changes_the_keys():
    other_window = CacheSpec((FULL, Group(Kind.WINDOW, 16, 64)), 16)
    namespaces = [
        Namespace.of(SPEC, ""),
        Namespace.of(SPEC, "team"),
        Namespace.of(SPEC, "", dtype="fp8_e4m3"),
        Namespace.of(SPEC, "", dtype="fp8_e5m2"),
        Namespace.of(other_window, ""),
        Namespace.of(CacheSpec(SPEC.groups, 16, lookahead=1), ""),
    ]
    scopes = [
        KeyScope(n, layout, adapter) for n in namespaces for layout in "ab" for adapter in ("", "c")
    ]
    assert len({salt for scope in scopes for salt in (scope.prefix, scope.checkpoint)}) == 48


def test_a_value_with_no_stable_text_form_is_refused():
    with pytest.raises(TypeError):
        _ = Namespace.of(SPEC, "", thing=object()).id


def test_a_page_is_the_concatenation_of_its_shards():
    shape, same = SHARDS.plan((8, 0)).shapes
    assert (shape.sizes, shape.offset(1), shape.size_bytes) == ((864, 1664), 896, 896 + 1664)
    assert same == shape
    assert SHARDS.plan((0, 4)).shapes[0].sizes == (104,)


def test_a_node_has_only_its_own_ranks_shards():
    apart = ShardMap(SPEC, [replace(rank, node=str(i)) for i, rank in enumerate(SHARDS.ranks)])
    assert [shape.sizes for shape in apart.plan((8, 0)).shapes] == [(864, 0), (0, 1664)]
    assert (apart.id, apart.spans_nodes, SHARDS.spans_nodes) == (SHARDS.id, True, False)


def test_a_load_leaves_out_the_blocks_on_either_side_of_the_hit():
    chain = HashChain(SPEC, SHARDS, KeyScope(Namespace({}), ""), HASHES)

    def table(group, start, stop):
        return [100 * (group + 1) + i for i in range(start, stop)]

    checkpoint, pages = chain.load_copies(Hit(position=288, reach=512), 240, table, LookupResult())
    assert checkpoint.block_ids[1] == [-1, 215, 216, 217]
    assert pages.keys == chain.keys(chain.scope.prefix, 128, 384, 128)
    assert pages.block_ids[0] == [
        *[-1] * 7,
        115,
        116,
        117,
        *[-1] * 6,
    ]
