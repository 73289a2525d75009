"""Test vllm-ascend's documented prefill/decode set-up on real vLLM.

vLLM's MooncakeConnector, over TCP, stands in for vllm-ascend's MooncakeConnectorV1. It listens on
every address, so these tests run where there is only loopback.
"""

import re
import socket
import uuid

import pytest

from tests.support import models
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.engine import Engine
from tests.support.vllm.server import Server

BOOTSTRAP = "http://127.0.0.1:8998"
HITS = "vllm:ascend_store_tokens_hit_total"
MISSES = "vllm:ascend_store_tokens_missed_total"


@pytest.fixture(autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("needs a network namespace with only loopback")


def documented(role, nodes, **store_keys):
    sizes = {"dp_size": 1, "tp_size": 1}
    point_to_point = {
        "kv_connector": "MooncakeConnector",
        "kv_connector_module_path": "tests.support.backends.cpu_mooncake",
        "kv_role": role,
        "kv_port": "20001",
        "kv_connector_extra_config": {
            "prefill": sizes,
            "decode": sizes,
            "mooncake_protocol": "tcp",
        },
    }
    ours = {"dir": str(nodes.dir), "lookup_timeout": 10, "transfer_timeout": 10}
    store = {
        "kv_connector": "AscendStoreConnector",
        "kv_connector_module_path": "ascend_store.engines.vllm",
        "kv_role": role,
        "kv_connector_extra_config": {"lookup_rpc_port": "0", "backend": "mooncake"}
        | ours
        | store_keys,
    }
    return {
        "kv_connector": "MultiConnector",
        "kv_role": role,
        "engine_id": role,
        "kv_connector_extra_config": {"connectors": [point_to_point, store]},
    }


def hand_over():
    """Return the `kv_transfer_params` that a proxy gives the prefill and decode sides."""
    both = {"transfer_id": uuid.uuid4().hex}
    remote = {"remote_engine_id": "kv_producer", "remote_bootstrap_addr": BOOTSTRAP}
    return both | {"do_remote_decode": True}, both | remote | {"do_remote_prefill": True}


def test_the_documented_servers_hit_the_pool_and_report_both_children(node, tmp_path):
    model = models.save(tmp_path / "llama", "llama", 0)

    def serve(role):
        transfer, log = documented(role, node), tmp_path / f"{role}.log"
        return Server(model, transfer, log, "--no-enable-prefix-caching", PYTHONHASHSEED="0")

    def ask():
        to_prefill, to_decode = hand_over()
        first = prefill.complete(tokens(1000), 1, kv_transfer_params=to_prefill)
        assert first["kv_transfer_params"] is None
        answer = decode.complete(tokens(1000), kv_transfer_params=to_decode)
        cached = first["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, answer["choices"][0]["token_ids"]

    with serve("kv_producer") as prefill, serve("kv_consumer") as decode:
        prefill.wait_until_up()
        decode.wait_until_up()
        alone = decode.complete(tokens(1000))["choices"][0]["token_ids"]
        assert node.status()["pages"] == 0
        assert ask() == (0, alone)
        eventually(lambda: node.status()["pages"] == 7)
        assert ask() == (896, alone)

        eventually(lambda: prefill.metric(HITS) == 896)
        assert prefill.metric(MISSES, reason="not_stored") == 896
        eventually(lambda: prefill.metric("vllm:mooncake_bytes_transferred_count") == 2)
        eventually(lambda: re.search("AscendPoolConnector={[^}]*'tokens_hit': 896", prefill.log()))
        eventually(lambda: "MooncakeConnector={" in prefill.log())
        eventually(lambda: decode.metric(MISSES, reason="bypassed") == 3 * 896)
        assert decode.metric(HITS) == 0
        assert decode.metric("vllm:external_prefix_cache_hits_total") == 2 * 1000
        eventually(lambda: prefill.metric("vllm:kv_cache_usage_perc") == 0)
    eventually(lambda: node.status()["leased_bytes"] == 0)


@pytest.mark.parametrize("name", ["llama", "qwen3next"])
def test_what_a_decoder_saves_serves_the_next_turns_prefill(node, tmp_path, name):
    model = models.save(tmp_path / name, name, 0)
    saves = {"consumer_is_to_put": True, "consumer_is_to_load": True}
    prefill, decode = (
        Engine(model, documented(role, node, **keys), False, log=tmp_path / f"{role}.log")
        for role, keys in (("kv_producer", {}), ("kv_consumer", saves))
    )
    try:
        to_prefill, to_decode = ({"kv_transfer_params": params} for params in hand_over())
        prompt = tokens(600)
        prefill.ask(prompt, max_tokens=1, extra_args=to_prefill)
        eventually(lambda: node.status()["pages"] > 0)
        answer = decode.ask(prompt, max_tokens=200, extra_args=to_decode)
        assert node.count("tokens_hit") == 0  # the first child won, though the pool had a hit

        turn = prompt + answer.tokens + tokens(20, 1)
        own_hit = decode.ask(turn)
        eventually(lambda: prefill.call(lambda llm: llm.reset_prefix_cache()))
        from_pool = prefill.ask(turn)
        assert from_pool.cached == 768
        assert from_pool.tokens == own_hit.tokens
    finally:
        for engine in (prefill, decode):
            engine.close()
        for log in tmp_path.glob("*.log"):
            print(log.read_text()[-6000:])
    eventually(lambda: node.status()["leased_bytes"] == 0)
