"""Test engines of different TP and PP sizes on real nodes. `Engine.ask` checks each loaded byte."""

import random

import pytest

from ascend_store import Kind
from ascend_store.core.lookup import LookupResult
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.pool_client import node_control
from ascend_store.utils.allocator import rounded
from tests.support.backends.unruly_backend import install
from tests.support.nodes import Nodes
from tests.support.rank_models import DENSE, HYBRID, shard_files
from tests.support.ranks import Engine, ModelLayer

PAGE_BYTES = 4 * 8 * 128 * 16


def random_model(rng):
    """Return a random model, and the TP sizes that it supports."""
    heads = rng.choice([16, 16, 12, 15])
    sizes = [size for size in range(1, 17) if heads % size == 0]
    totals = [n for n in sizes if all(max(n, size) % min(n, size) == 0 for size in sizes)]
    layers = []
    for _ in range(rng.choice([3, 5, 16])):
        kind = rng.choice([Kind.FULL, Kind.FULL, Kind.WINDOW, Kind.STATE])
        more = (heads, rng.choice(totals)) if kind is Kind.STATE else ()
        layers.append(ModelLayer(kind, (*more, rng.choice(totals)), rng.random() < 0.5))
    return layers, sizes


def test_any_layout_reads_what_any_others_wrote(nodes):
    nodes.serve("512MiB")
    for seed in range(12):
        rng = random.Random(seed)
        (model, sizes), hit = random_model(rng), 0
        for num_tokens in (150, 300, 400, 400):  # Each prompt extends the earlier ones.
            tp = rng.choice(sizes)
            pp = rng.randint(1, min(len(model), 32 // tp))
            group_size = rng.choice([1, 2, 99])
            with Engine(model, [nodes], tp, pp, group_size=group_size, name=str(seed)) as engine:
                assert engine.ask(num_tokens) >= hit, (seed, tp, pp)
                assert engine.save_failure is None
            hit = (num_tokens - 1) // 16 * 16


@pytest.mark.parametrize("model", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_new_node_finds_the_layouts_on_its_disk(nodes, tmp_path, model):
    for tp, pp, num_tokens, hit in ((8, 1, 200, 0), (1, 2, 400, 192), (4, 1, 400, 384)):
        nodes.serve(disk=tmp_path / "disk", disk_size="64MiB")
        nodes.settled()
        with Engine(model, [nodes], tp, pp) as engine:
            assert engine.ask(num_tokens) == hit
        node_control.stop(nodes.dir)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2), (8, 1)])
def test_a_lost_shard_is_a_miss_from_its_page_on(nodes, tmp_path, tp, pp):
    nodes.serve(disk=tmp_path / "disk", disk_size="64MiB")
    with Engine(DENSE, [nodes], 2, 2) as writer:
        writer.ask(257)
        nodes.settled()
        before = set(shard_files(tmp_path / "disk"))
        writer.ask(385)
        nodes.settled()
        third = set(shard_files(tmp_path / "disk")) - before
        writer.ask(513)
    node_control.stop(nodes.dir)
    assert len(third) == 4
    max(third).unlink()
    nodes.serve()
    nodes.settled()
    with Engine(DENSE, [nodes], tp, pp) as reader:
        assert reader.ask(513) == 256
        assert reader.ask(513) == 512  # it has filled the gap, in its own layout


@pytest.mark.parametrize("heads", [1, 2])
def test_what_ranks_replicate_is_stored_once_and_fetched_once(nodes, tmp_path, heads):
    model = [ModelLayer(heads=(heads,))] * 4
    page_bytes = PAGE_BYTES // 8 * heads + heads * HEADER_BYTES
    nodes.serve(disk=tmp_path / "disk", disk_size="64MiB")
    with Engine(model, [nodes], tp=8) as engine:
        engine.ask(257)
        assert nodes.status()["used_bytes"] == 2 * rounded(page_bytes)
        node_control.stop(nodes.dir)
        assert sum(path.stat().st_size for path in shard_files(tmp_path / "disk")) == 2 * page_bytes
        nodes.serve()
        nodes.settled()
        assert engine.ask(257) == 256
        assert nodes.count("pages_fetched.disk") == 2


def test_churn_with_8_ranks_leaves_only_whole_pages_on_disk(nodes, tmp_path):
    """Only the disk is checked: memory may hold an unfinished page until the next sweep.

    See tests/ut/node/memory/test_memory_tier.py.
    """
    nodes.serve("1MiB", disk=tmp_path / "disk", disk_size="3MiB")
    with Engine(DENSE, [nodes], 8) as first, Engine(DENSE, [nodes], 4, 2) as second:
        for text in range(40):
            (first, second)[text % 2].ask(385, text)
        nodes.settled()
        pages = [path.name.rpartition("-")[0] for path in shard_files(tmp_path / "disk")]
        assert 20 < len(set(pages)) < 120 and all(pages.count(page) == 8 for page in pages)
        assert first.ask(385, 39) == 384


@pytest.mark.parametrize(
    ("model", "other", "cure"),
    [
        (HYBRID, {"block_size": 32}, "needs_same_block_size"),
        (DENSE, {"context": "dcp 2"}, "needs_same_cp_size"),
        ([*DENSE, ModelLayer(Kind.STATE, declares_heads=False)], {"tp": 2}, "needs_same_tp_size"),
        (DENSE, {"name": "another model", "block_size": 32}, "not_stored"),
    ],
)
def test_a_layout_that_cannot_be_mapped_is_a_miss_that_names_the_remedy(
    nodes, tmp_path, model, other, cure
):
    nodes.serve(disk=tmp_path / "disk", disk_size="64MiB")
    with Engine(model, [nodes]) as writer:
        writer.ask(257)
        assert writer.misses() == {"not_stored": 256}
    node_control.stop(nodes.dir)
    nodes.serve()
    nodes.settled()
    with Engine(model, [nodes], **other) as reader:
        assert [reader.ask(257), reader.ask(257)] == [0, 256]
        assert reader.misses() == {cure: 256}


def test_an_engine_across_hosts_loads_what_one_of_them_holds_in_another_layout(
    nodes, tmp_path, monkeypatch
):
    (store := tmp_path / "store").mkdir()
    model = [ModelLayer(heads=(1,))] * 4  # so that each host needs the whole page
    with Nodes(tmp_path / "other") as other:
        env = install(tmp_path)
        for host in (nodes, other):
            host.serve(env=env, backend=f"unruly://{store}")
            host.settled()
        with Engine(model, [nodes], pp=2) as first, Engine(model, [other], tp=2) as second:
            first.ask(257)
            # Simulate both engines receiving the prompt at the same time.
            monkeypatch.setattr(second.index, "poll_lookup", lambda *_: LookupResult())
            assert second.ask(257) == 0
        nodes.settled(), other.settled()
        with Engine(model, [nodes, other], tp=4) as across:
            assert across.ask(257) == 256
