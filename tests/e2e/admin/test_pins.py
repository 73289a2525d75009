"""Test that pins on real nodes survive floods of other prompts."""

import itertools

import pytest

from ascend_store.client import Prompt, pb
from ascend_store.pool_client import node_control
from tests.support import admin
from tests.support.nodes import Nodes, eventually
from tests.support.rank_models import DENSE, HYBRID, MODELS, ask, await_namespace
from tests.support.ranks import Engine, prompt

_texts = itertools.count(100)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("pool")) as nodes:
        nodes.serve("2MiB")
        with admin.client(nodes) as client:
            yield nodes, client


def flood(nodes):
    """Save other prompts that total twice the node's memory."""
    with Engine(DENSE, [nodes], name="flood") as engine:
        for _ in range(14):
            ask(nodes, engine, 640, text=next(_texts))


@pytest.mark.parametrize("name", ["dense", "hybrid"])
@pytest.mark.parametrize(
    ("num_pinned", "fork"), [(310, 288), (300, 304)], ids=["forks before its end", "forks after"]
)
def test_a_system_prompt_pinned_before_its_first_use_outlasts_a_flood(
    shared, name, num_pinned, fork
):
    (nodes, client), model = shared, f"{name} {fork}"
    system = prompt(fork + 5)
    pinned = Prompt(model=model, token_ids=(system + [9] * 20)[:num_pinned])
    with Engine(MODELS[name], [nodes], name=model) as engine:
        ask(nodes, engine, 20, text=2)
        await_namespace(client, engine)
        pin = client.pin(pinned, 3600)
        assert client.pin(pinned, 7200).id == pin.id
        for question in (1, 2):
            ask(nodes, engine, system + [question] * 200)
        flood(nodes)
        assert ask(nodes, engine, system + [3] * 200) == fork
        client.unpin(pinned if name == "dense" else pin.id)
        flood(nodes)
        assert ask(nodes, engine, system + [4] * 200, saves=False) == 0
    assert not nodes.status()["pinned_bytes"]
    admin.refused("NOT_FOUND", client.unpin, pin.id)


def test_a_pin_retains_its_reported_size_within_its_tenants_limit_and_expires(shared):
    nodes, client = shared
    short, long = (Prompt(model="bounded", token_ids=prompt(n)) for n in (280, 540))
    with Engine(DENSE, [nodes], name="bounded", tenant="small") as engine:
        ask(nodes, engine, 280)
        await_namespace(client, engine)
    client.set_quota("small", max_pinned_bytes=200 << 10)
    (rule,) = client.pin(short, 3600).outcome.rules
    assert not rule.pin.chains
    eventually(lambda: nodes.status()["pinned_bytes"] == rule.pin.size_bytes)
    assert "max_pinned_bytes" in admin.refused("RESOURCE_EXHAUSTED", client.pin, long, 60)
    alike = client.pin(Prompt(model="bounded", token_ids=prompt(260)), 3600)  # it adds no page
    client.unpin(alike.id)

    assert "365 days" in admin.refused("INVALID_ARGUMENT", client.pin, short, 366 * 86400)
    admin.refused("INVALID_ARGUMENT", client.pin, short, 0)
    tiny = Prompt(model="bounded", token_ids=[1])
    assert "shorter than a block" in admin.refused("INVALID_ARGUMENT", client.pin, tiny, 60)
    client.pin(short, 0.1)
    eventually(lambda: not nodes.status()["pinned_bytes"])


def test_a_pin_outlasts_a_restart_and_an_invalidation(nodes, tmp_path):
    nodes.serve(disk=tmp_path / "disk", disk_size="64MiB", lookup_timeout=10, transfer_timeout=20)
    nodes.settled()
    asked = Prompt(token_ids=prompt(600))
    with Engine(HYBRID, [nodes]) as engine, admin.client(nodes) as client:
        ask(nodes, engine, 300)
        await_namespace(client, engine)
        client.pin(asked, 3600)
    node_control.stop(nodes.dir)
    nodes.serve()

    def pinned_hit():
        client.evict(tenant="default")
        return client.locate(asked, farthest=pb.TIER_MEMORY).locations[0].hit_tokens

    with admin.client(nodes) as client, Engine(HYBRID, [nodes]) as engine:
        eventually(lambda: pinned_hit() == 288)
        client.invalidate(engine.namespace_info.id)
        assert pinned_hit() == 0
        assert ask(nodes, engine, 600) == 0
        await_namespace(client, engine)
        assert pinned_hit() == 592
