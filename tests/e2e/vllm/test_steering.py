"""What an operator sees of an engine and does to it, and what its KV events tell a router."""

import itertools
from contextlib import closing
from types import SimpleNamespace

import pytest
from vllm import SamplingParams
from vllm.config import KVEventsConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from ascend_store import Group, Kind
from ascend_store.client import Prompt, pb
from ascend_store.core.block_hashing import BlockHashScheme, block_hashes
from ascend_store.core.specs import CacheSpec
from ascend_store.engines.vllm.kv_layout.parallel import public_name
from ascend_store.engines.vllm.versions import release
from tests.support.admin import client, refused
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm import hints
from tests.support.vllm.router import Router


def publishing(nodes):
    endpoint = f"ipc://@{nodes.dir}/events"[:100]
    config = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint=endpoint)
    return config, closing(Router(endpoint))


def located(admin, model, prompt, **fields):
    locations = admin.locate(Prompt(model=model, token_ids=prompt, **fields)).locations
    return max((location.hit_tokens for location in locations), default=0)


@pytest.mark.parametrize("algorithm", ["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"])
def test_token_ids_hash_to_the_engines_own_chain(algorithm, monkeypatch):
    function = get_hash_fn_by_name(algorithm)
    monkeypatch.setattr(kv_cache_utils, "NONE_HASH", function("seed"), raising=False)
    hashing = BlockHashScheme(f"{release().hash_scheme} {algorithm}", function("seed"))
    prompt = [0, 23, 24, 255, 256, 65_535, 65_536, 1 << 30, *tokens(89)]
    for lookahead in (0, 16) if release().name == "0.23" else (0, 1, 3):
        ahead = () if release().name == "0.23" else (lookahead,)
        hasher = kv_cache_utils.get_request_block_hasher(16, function, *ahead)
        spec = CacheSpec((Group(Kind.FULL, 32),), 16, lookahead)
        for salt in ("", "pepper \N{HOT PEPPER}"):
            request = Request(
                "", prompt, SamplingParams(), None, cache_salt=salt or None, block_hasher=hasher
            )
            theirs = list(release().block_hashes(request, lookahead))
            assert len(theirs) >= 5
            assert block_hashes(hashing, spec, prompt, salt) == theirs


def test_a_real_engine_is_seen_switched_and_invalidated_and_tells_a_router(start, nodes):
    (node := nodes).serve(max_keep="1h")
    config, subscription = publishing(node)
    settings = {"tenant": "blue", "engine_name": "first"}
    options = {"kv_events_config": config, "served_model_name": "tiny", "disable_log_stats": False}
    engine = start("llama", settings=settings, in_process=False, **options)
    prompt = tokens(1000)

    def ask(prompt):
        engine.forget()
        return engine.ask(prompt).cached

    def attached():
        return [(e["name"], e["tenant"]) for e in node.status()["engines"] if e["namespace"]]

    with subscription as router, client(node) as admin:
        # A subscriber misses what is sent before it has joined.
        eventually(lambda: engine.forget() or router.listen().num_batches, 60)
        assert eventually(attached) == [("first", "blue")]  # before any request
        assert engine.ask(prompt).cached == 0
        (request,) = admin.list_requests()
        assert (request.num_tokens, request.engine) == (1000, "first")
        eventually(lambda: located(admin, "tiny", prompt) == router.hit(prompt) == 896)
        assert located(admin, "tiny", prompt, cache_salt="s") == 0
        engine.ask({"prompt_token_ids": tokens(300, 1), "cache_salt": "s"})
        eventually(lambda: located(admin, "tiny", tokens(300, 1), cache_salt="s") == 256)
        assert eventually(lambda: router.listen().events[1:])[0].extra_keys[0] == ("s",)

        admin.set_mode(pb.MODE_OFF, "first")
        assert (ask(prompt), ask(tokens(300, 2))) == (0, 0)
        admin.set_mode(pb.MODE_SAVE_ONLY, "tiny")
        assert (ask(prompt), ask(tokens(300, 3))) == (0, 0)
        admin.set_mode(pb.MODE_ON)
        eventually(lambda: located(admin, "tiny", tokens(300, 3)) == 256)
        assert (ask(tokens(300, 2)), ask(tokens(300, 3)), ask(prompt)) == (0, 256, 896)
        assert node.count("tokens_missed.switched_off") == 2 * (896 + 256)
        assert node.count("tokens_hit.memory") == 256 + 896

        # From here on the engine is idle whenever the pool changes.
        eventually(lambda: router.hit(prompt) == 896)
        admin.invalidate(model="tiny")
        eventually(lambda: not router.listen().stored[0])
        assert engine.ask(prompt).cached == 0  # its own cache had the pages that it loaded
        eventually(lambda: located(admin, "tiny", prompt) == router.hit(prompt) == 896)
        admin.evict(tenant="blue")
        eventually(lambda: not router.listen().stored[0])
        assert ask(prompt) == 0
        eventually(lambda: router.hit(prompt) == 896)
        hints.check(engine, node, admin)
        node.restart()
        eventually(lambda: not router.listen().stored[0])
        assert eventually(attached) == [("first", "blue")]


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


def test_s7_an_index_rebuilt_from_the_events_agrees_with_lookup(stand_in, node):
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
        # It saves only the pages that its output touches, which leaves a gap before them.
        prompt = list(engine.ask(prompt[:400], 150).all_token_ids)
        agree(prompt, range(24, 34), range(30, 34))
        assert located(admin, "tiny", prompt) == router.hit(prompt) == 0

        # Another fills the gap. One of its short pages lies within a whole page.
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


def test_an_engine_whose_hashes_cannot_be_reproduced_says_so_and_serves(stand_in, node, said):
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
def test_an_engines_name(monkeypatch, given, engine_id, size, index, expected):
    monkeypatch.setattr("socket.gethostname", lambda: "box.example")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,3")
    config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(engine_id=engine_id),
        parallel_config=SimpleNamespace(data_parallel_size=size, data_parallel_index=index),
    )
    assert public_name(config, given) == expected
