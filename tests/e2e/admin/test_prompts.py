"""Check Locate and Prefetch on real nodes against the bytes that engines then load."""

import os
import random
from contextlib import ExitStack

import pytest

from ascend_store.client import Prompt, pb
from ascend_store.pool_client import node_control
from ascend_store_redis import RedisDriver
from tests.support import admin
from tests.support.nodes import Nodes, eventually
from tests.support.rank_models import (
    BACKEND,
    DENSE,
    DISK,
    HYBRID,
    MEMORY,
    MODELS,
    ask,
    await_namespace,
    shard_files,
)
from tests.support.ranks import Engine, prompt


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("pool")) as nodes:
        nodes.serve()
        with admin.client(nodes) as client:
            yield nodes, client


def where(location):
    return [(each.start_token, each.end_token, each.tier) for each in location.stretches]


@pytest.mark.parametrize("name", MODELS)
def test_locate_predicts_an_engines_hit(shared, name):
    (nodes, client), rng, hits = shared, random.Random(0), set()
    with Engine(MODELS[name], [nodes], name=name) as engine:
        ask(nodes, engine, 20)
        await_namespace(client, engine)
        for _ in range(25):
            own = rng.randrange(3)
            tokens = prompt(rng.choice([5, 128, 200, 400])) + [own] * rng.choice([1, 17, 150])
            (by_tokens,) = client.locate(Prompt(model=name, token_ids=tokens)).locations
            hashes = engine.hashes(tokens[:-1]) or [bytes(16)]
            by_hashes = client.locate(
                Prompt(namespace=engine.namespace_info.id[:9], block_hashes=hashes)
            )
            hit = ask(nodes, engine, tokens)
            assert by_tokens.hit_tokens == by_hashes.locations[0].hit_tokens == hit
            assert where(by_tokens) == [(0, hit, MEMORY)] * (hit and name != "states")
            assert by_tokens.checkpoint_tier == MEMORY * (hit and name != "dense")
            assert by_tokens.engines == [engine.name]
            hits.add(hit)
        assert len(hits) > 4
        (by_id,) = client.locate(Prompt(request_id=engine.last_request)).locations
        assert by_id.hit_tokens == (len(tokens) - 1) // 16 * 16


def test_locate_follows_the_switch_and_the_epoch(shared):
    nodes, client = shared
    asked = Prompt(model="steered", token_ids=prompt(5000))
    with Engine(DENSE, [nodes], name="steered") as engine:
        ask(nodes, engine, 300)
        await_namespace(client, engine)
        client.set_mode(pb.MODE_SAVE_ONLY, engine.name)
        (found,) = client.locate(asked).locations
        assert (found.hit_tokens, found.trouble) == (0, "switched_off")
        assert where(found) == [(0, 288, MEMORY)]
        client.set_mode(pb.MODE_ON, engine.name)
        assert client.locate(asked).locations[0].hit_tokens == 288
        client.invalidate(engine.namespace_info.id)
        assert client.locate(asked).locations[0].hit_tokens == 0
        ask(nodes, engine, 200)
        assert client.locate(asked).locations[0].hit_tokens == 192


def test_a_model_name_resolves_to_each_of_its_namespaces_and_bad_prompts_are_refused(shared):
    nodes, client = shared
    for tenant, num_tokens in (("red", 100), ("blue", 300)):
        with Engine(DENSE, [nodes], name="twice", tenant=tenant) as engine:
            ask(nodes, engine, num_tokens)
            await_namespace(client, engine)
    with Engine(DENSE, [nodes], name="once") as engine:
        ask(nodes, engine, 20)
        await_namespace(client, engine)

    def hits(**names):
        response = client.locate(Prompt(token_ids=prompt(400), **names))
        return [each.hit_tokens for each in response.locations]

    def refusal(code, **fields):
        return admin.refused(code, client.locate, Prompt(**fields))

    assert hits(model="twice") == [288, 96]
    assert hits(model="twice", tenant="red") == [96]
    assert "cache_salt" in refusal(
        "FAILED_PRECONDITION", model="once", token_ids=[1], cache_salt="s"
    )
    assert "twice" in refusal("NOT_FOUND", model="thrice", token_ids=[1])
    assert "blue, red" in refusal("NOT_FOUND", model="twice", tenant="green", token_ids=[1])
    assert "name a model" in refusal("INVALID_ARGUMENT", token_ids=[1])
    assert "one of" in refusal("INVALID_ARGUMENT", model="once")
    assert "one of" in refusal("INVALID_ARGUMENT", request_id="a", token_ids=[1])
    assert "at least 16" in refusal("INVALID_ARGUMENT", model="once", block_hashes=[b"short"])
    assert "no recent request" in refusal("NOT_FOUND", request_id="never")
    assert "1,048,576" in refusal("RESOURCE_EXHAUSTED", model="once", token_ids=[1] * (2**20 + 1))


def test_locate_neither_refreshes_pages_nor_records_a_fork(nodes):
    nodes.serve("1MiB")
    with admin.client(nodes) as client, Engine(HYBRID, [nodes]) as engine:
        ask(nodes, engine, 300)
        await_namespace(client, engine)
        for text in range(2, 12):
            client.locate(Prompt(token_ids=prompt(300)))
            ask(nodes, engine, 300, text=text)
        assert client.locate(Prompt(token_ids=prompt(300))).locations[0].hit_tokens == 0

        client.locate(Prompt(token_ids=prompt(200, 20) + [1] * 50))
        ask(nodes, engine, prompt(200, 20) + [2] * 50, text=20)
        assert ask(nodes, engine, prompt(200, 20) + [3] * 50, text=20) == 0
        assert ask(nodes, engine, prompt(200, 20) + [4] * 50, text=20) == 192


def test_prefetch_brings_each_page_in_its_writers_layout_with_no_engine_attached(nodes, tmp_path):
    nodes.serve(disk=tmp_path / "disk", disk_size="64MiB", lookup_timeout=10, transfer_timeout=20)
    nodes.settled()
    for tp, pp, num_tokens in ((8, 1, 200), (1, 2, 420)):
        with Engine(HYBRID, [nodes], tp, pp) as engine, admin.client(nodes) as client:
            ask(nodes, engine, num_tokens)
            await_namespace(client, engine)
    node_control.stop(nodes.dir)
    nodes.serve()
    nodes.settled()
    asked, files = Prompt(token_ids=prompt(500)), sorted(tmp_path.glob("disk/v1/*/as1-*"))
    with admin.client(nodes) as client:
        counts = nodes.status()["counts"]
        (found,) = client.locate(asked).locations
        assert (where(found), found.checkpoint_tier) == ([(0, 416, DISK)], DISK)
        assert client.locate(asked, farthest=MEMORY).locations[0].hit_tokens == 0
        assert (nodes.status()["pages"], nodes.status()["counts"]) == (0, counts)
        assert sorted(tmp_path.glob("disk/v1/*/as1-*")) == files

        client.prefetch(Prompt(token_ids=prompt(200)))
        assert where(client.locate(asked).locations[0]) == [(0, 128, MEMORY), (128, 416, DISK)]
        (found,) = client.prefetch(asked).locations
        assert (where(found), found.checkpoint_tier) == ([(0, 416, MEMORY)], MEMORY)
        assert not found.trouble and not found.engines
    assert not nodes.status()["leased_bytes"] and not nodes.count("pages_read")
    fetched = nodes.count("pages_fetched.disk")
    with Engine(HYBRID, [nodes], 4) as engine:
        assert ask(nodes, engine, 500) == 416
    assert nodes.count("pages_fetched.disk") == fetched

    nodes.settled()
    with admin.client(nodes) as client:
        client.set_quota("default", max_bytes=80 << 10)
        client.evict(tenant="default")
        (found,) = client.prefetch(asked).locations
        assert (where(found)[0], found.trouble) == ((0, 256, MEMORY), "pool_full")
        client.set_quota("default")
        for file in shard_files(tmp_path / "disk"):
            with file.open("r+b") as opened:
                opened.seek(-8, os.SEEK_END)
                opened.write(b"damaged!")
        assert client.prefetch(asked).locations[0].trouble == "corrupt"


def test_one_node_queries_the_backend_for_a_whole_fleet(tmp_path):
    asked = Prompt(token_ids=prompt(500))
    with ExitStack() as stack:
        redis = stack.enter_context(RedisDriver.servers(tmp_path, "127.0.0.1", 64 << 20))
        a, b, _ = fleet = [stack.enter_context(Nodes(tmp_path / name)) for name in "abc"]
        for nodes, backend in zip(fleet, (redis.url, redis.url, ""), strict=True):
            patient = {"lookup_timeout": 10, "tier_timeout": 20, "transfer_timeout": 20}
            nodes.serve(fleet=redis.url, node_name=nodes.dir.name, backend=backend, **patient)
        client = stack.enter_context(admin.client(a))
        eventually(lambda: len(client.status().nodes) == 3, 60)
        for nodes in (a, b):
            nodes.settled()
        with Engine(HYBRID, [a]) as engine:
            ask(a, engine, 300)
            await_namespace(client, engine)
        a.settled()

        def peeks():
            return sum(b.status()["latencies"].get("peek.backend", {}).get("counts", ()))

        def locate(node=""):
            """Return the locations, and whether node b queried the backend itself.

            Node b does that if node a is slow.
            """
            before, found = peeks(), client.locate(asked, node).locations
            return [(e.node, where(e), e.checkpoint_tier) for e in found], peeks() > before

        on_a, on_b = ("a", [(0, 288, MEMORY)], MEMORY), ("b", [(0, 288, BACKEND)], BACKEND)
        eventually(lambda: locate("b") == ([on_b], True))
        eventually(lambda: locate() == ([on_a, on_b, ("c", [], 0)], False))
        (found,) = client.prefetch(asked, "b").locations
        assert (where(found), found.checkpoint_tier) == on_a[1:]
