"""Test how an operator observes and controls an engine, and the KV events that routers get."""

import itertools
from types import SimpleNamespace

import pytest

from ascend_store.client import Prompt
from ascend_store.engines.vllm.kv_layout.parallel import public_name
from tests.support.admin import client, refused
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.steering import (
    check_block_hashes_match,
    check_operator_controls_engine,
    located,
    publishing,
)


@pytest.mark.parametrize("algorithm", ["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"])
def test_token_ids_hash_to_the_engines_own_chain(algorithm, monkeypatch):
    check_block_hashes_match(algorithm, monkeypatch)


def test_a_real_engine_is_listed_switched_and_invalidated_and_publishes_kv_events(start, nodes):
    check_operator_controls_engine(start, nodes)


def test_tenants_share_nothing_and_each_hit_is_credited_to_its_tier(stand_in, nodes, tmp_path):
    from tests.support.vllm.stand_in import full

    nodes.serve(disk=tmp_path / "disk", disk_size="64MiB")
    nodes.settled()
    blue, red = stand_in([full()], {"tenant": "blue"}), stand_in([full()], {"tenant": "red"})
    blue.ask(tokens(700))
    assert red.ask(tokens(700)).cached == 0
    eventually(lambda: nodes.status()["pages"] == 2 * 6)
    nodes.settled()
    nodes.process.terminate()
    nodes.process.wait()
    nodes.serve()
    nodes.settled()
    assert blue.reset_prefix_cache()
    assert blue.ask(tokens(257), 1).cached == 256  # and so they are in memory again
    assert blue.reset_prefix_cache()
    request = blue.add(tokens(700))
    blue.run(until=lambda: request.status.name == "WAITING_FOR_REMOTE_KVS")
    connector = blue.scheduler.connector
    assert connector.get_external_cache_hit_sources(request, 688) == {"host": 256, "disk": 432}
    blue.run()
    counts = connector._scheduler.store.totals()
    assert (counts["tokens_hit.memory"], counts["tokens_hit.disk"]) == (256, 256 + 432)


def test_an_index_rebuilt_from_the_events_agrees_with_lookup(stand_in, node):
    from tests.e2e.vllm.conftest import PATIENT
    from tests.support.vllm.engine import connector
    from tests.support.vllm.stand_in import full, window

    config, subscription = publishing(node)
    groups, prompt, seeds = [full(), window(64)], tokens(1000), itertools.count(1)
    decoder = connector(node.dir, "kv_consumer", save_decode_cache=True, **PATIENT)
    engine = stand_in(groups, transfer=decoder, kv_events_config=config, served_model_name="tiny")
    other = stand_in(groups, served_model_name="tiny")

    def agree(prompt, prefix, window):
        def check():
            engine.ask(tokens(3), 1)  # this engine publishes only in a step
            return (router.blocks(prompt), router.blocks(prompt, 1)) == ([*prefix], [*window])

        eventually(check)

    with subscription as router, client(node) as admin:
        eventually(lambda: engine.ask(tokens(17, next(seeds)), 1) and router.listen().num_batches)
        # The engine saves only the pages that its output touches, which leaves a gap before them.
        prompt = list(engine.ask(prompt[:400], 150).all_token_ids)
        agree(prompt, range(24, 34), range(30, 34))
        assert located(admin, "tiny", prompt) == router.hit(prompt) == 0

        # Another engine fills the gap. One of its short pages lies within a whole page.
        other.ask(prompt[:200], 1), other.ask(prompt[:390], 1)
        eventually(lambda: located(admin, "tiny", prompt) == 544)
        engine.ask(prompt, 1)
        agree(prompt, range(34), [*range(8, 12), *range(20, 24), *range(30, 34)])
        assert router.hit(prompt) == 544
        kinds = {(e.group_idx, e.kv_cache_spec_sliding_window) for e in router.events}
        assert kinds == {(0, None), (1, 64)}

        admin.evict(Prompt(model="tiny", token_ids=prompt[:129]))
        agree(prompt, range(8, 34), [*range(8, 12), *range(20, 24), *range(30, 34)])
        assert located(admin, "tiny", prompt) == router.hit(prompt) == 0
        other.ask(prompt[:129], 1)
        eventually(lambda: located(admin, "tiny", prompt) == 544)
        engine.ask(prompt, 1)
        eventually(lambda: router.hit(prompt) == 544)


def test_an_engine_whose_hashes_cannot_be_reproduced_warns_and_keeps_serving(stand_in, node, said):
    from tests.support.vllm.stand_in import full

    engine = stand_in([full()], served_model_name="tiny")
    hasher = engine.request_block_hasher
    engine.request_block_hasher = lambda request: [each[::-1] for each in hasher(request)]
    engine.ask(tokens(300), 1)
    assert "cannot compute this engine's block hashes" in said()
    eventually(lambda: node.status()["pages"] == 3)
    with client(node) as admin:
        assert "hash" in refused("FAILED_PRECONDITION", located, admin, "tiny", tokens(300))
        assert admin.locate(Prompt(request_id="r0")).locations[0].hit_tokens == 288


@pytest.mark.parametrize(
    ("given", "engine_id", "size", "index", "expected"),
    [
        ("", "a", 1, 0, "box-dev2"),
        ("chat", "a", 1, 0, "chat"),
        ("chat", "a_dp0", 1, 0, "chat-dp0"),
        ("", "a", 2, 1, "box-dev2-dp1"),
    ],
)
def test_an_engines_public_name_comes_from_its_setting_id_or_host_and_devices(
    monkeypatch, given, engine_id, size, index, expected
):
    monkeypatch.setattr("socket.gethostname", lambda: "box.example")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,3")
    config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(engine_id=engine_id),
        parallel_config=SimpleNamespace(data_parallel_size=size, data_parallel_index=index),
    )
    assert public_name(config, given) == expected
