"""Test real vLLM engines on two hosts, each with its own node, that share a real backend."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.support import hosts as network
from tests.support import models
from tests.support.backends.cluster import BACKENDS, cluster
from tests.support.backends.two_hosts import PATIENT, compute, folder, hosts, start
from tests.support.models import tokens
from tests.support.nodes import Nodes, eventually
from tests.support.vllm.engine import DEFAULTS, ENVIRONMENT, connector

__all__ = ["folder", "hosts", "start"]  # fixtures

HIT = {"llama": 896, "qwen3next": 768}
WIDE = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}


@pytest.mark.parametrize("name", HIT)
def test_two_engines_hit_each_other_through_each_backend(start, hosts, folder, name):
    model = models.save(folder / "model", name)
    engines = [start(model, host) for host in hosts]
    for seed, backend in enumerate(BACKENDS):
        with cluster(backend, hosts, folder) as running:
            for i, (writer, reader) in enumerate([engines, engines[::-1]]):
                prompt = tokens(1000, 10 * seed + i)
                own_hit = compute(writer, prompt, HIT[name])
                running.settled()
                assert reader.ask(prompt) == own_hit, backend
                assert running.nodes[1 - i].count("pages_fetched.backend") > 0


@contextmanager
def second_rank(model, host, transfer, options, log):
    command = [*host.prefix, sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--headless", "--node-rank=1", f"--kv-transfer-config={json.dumps(transfer)}"]
    for name, value in (DEFAULTS | options).items():
        command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    env = os.environ | ENVIRONMENT | across_hosts(host)
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text()[-5000:])


def across_hosts(host):
    return {"VLLM_HOST_IP": host.address, "GLOO_SOCKET_IFNAME": "eth0"}


@pytest.mark.parametrize("name", HIT)
def test_one_engine_whose_two_ranks_use_different_nodes(start, hosts, folder, name):
    model = models.save(folder / "model", name)
    options = {"tensor_parallel_size": 2, "nnodes": 2, "master_addr": hosts[0].address}
    engine = start(model, hosts[0], in_process=False, env=across_hosts(hosts[0]), **options)
    theirs = connector(folder / "pool2", **PATIENT)
    with second_rank(model, hosts[1], theirs, options, folder / "rank1.log"):
        with Nodes(folder / "pool1") as alone:
            alone.serve()
            own_hit = compute(engine, tokens(1000), HIT[name])
            assert engine.ask(tokens(1000)).cached == 0
            assert "has no backend, and this engine needs one" in engine.log()
            eventually(lambda: alone.count("tokens_missed.no_backend"))
            assert alone.status()["used_bytes"] == 0
        for seed, backend in enumerate(BACKENDS if name == "llama" else BACKENDS[:1], 1):
            with cluster(backend, hosts, folder) as running:
                prompt = tokens(1000, seed)
                own_hit = compute(engine, prompt, HIT[name])
                running.settled()
                assert engine.ask(prompt) == own_hit, backend
                assert not any(node.count("pages_fetched.backend") for node in running.nodes)
                engine.forget()
                running.empty_the_memory()
                assert engine.ask(prompt) == own_hit, backend
                assert all(node.count("pages_fetched.backend") for node in running.nodes)
        engine.close()


def test_every_request_finishes_correctly_through_backend_faults(start, hosts, folder):
    model = models.save(folder / "model", "qwen3next")
    hurried = connector(folder / "pool2", **PATIENT | {"lookup_timeout": 1})
    writer, reader = start(model, hosts[0]), start(model, hosts[1], hurried)
    prompts = (tokens(1000, seed) for seed in range(1000))
    # The engine serves before its node and its backend have started.
    assert reader.ask(next(prompts)).cached == 0

    with cluster("redis", hosts, folder) as running:
        node = running.nodes[1]

        def hit(between=ExitStack):
            prompt = next(prompts)
            cold = writer.ask(prompt)
            writer.forget()
            running.settled()
            with between():
                answer = reader.ask(prompt)
            assert answer.tokens == cold.tokens
            return answer.cached

        @contextmanager
        def killed():
            running.servers.kill()
            yield
            running.servers.start()

        @contextmanager
        def stopped():
            running.servers.signal(signal.SIGSTOP)
            yield
            running.servers.signal(signal.SIGCONT)

        assert eventually(hit) == 768
        for fault in (stopped, hosts[1].cut_off, killed):
            missed = node.count("tokens_missed.not_stored")
            assert hit(fault) == 0
            assert node.count("tokens_missed.not_stored") == missed
            assert eventually(hit, timeout_s=60) == 768
        outages = (node.count(f"tokens_missed.backend_{how}") for how in ("down", "late"))
        assert sum(outages) >= 3 * 768

        # The pages are present at the lookup, and gone at the load.
        reader.call(flush_before_loads, running.servers.url)
        assert hit() == 0
        eventually(lambda: node.count("tokens_missed.evicted") == 768)


def flush_before_loads(llm, url):
    import redis

    from ascend_store.pool_client.transfer_client import NodeTransferClient

    def read(self, *args, read=NodeTransferClient.read, **kwargs):
        redis.Redis.from_url(url).flushall()
        return read(self, *args, **kwargs)

    NodeTransferClient.read = read


def test_a_burst_larger_than_the_memory_hits_until_the_link_is_slow(start, hosts, folder):
    """A prompt's KV is 32 MiB, and a node has 16 MiB."""
    model = models.save(folder / "model", "llama", **WIDE)
    writer, reader = (start(model, host, kv_cache_memory_bytes=256 << 20) for host in hosts)
    prompts = [tokens(1025, seed) for seed in range(6)]
    with cluster("redis", hosts, folder, memory="16MiB", memory_bytes=1 << 30) as running:
        node = running.nodes[1]
        own_hits = [compute(writer, prompt, 1024) for prompt in prompts]
        running.settled()
        answers = reader.ask_all(prompts)
        assert [answer.cached for answer in answers] == [1024] * 6
        assert [answer.tokens for answer in answers] == [answer.tokens for answer in own_hits]

        reader.forget()
        reader.ask(tokens(1025, 10))  # This lets the engine measure its prefill rate.
        running.settled()
        with hosts[1].throttled(2_000_000):
            for prompt, own_hit in zip(prompts, own_hits, strict=True):
                assert reader.ask(prompt).tokens == own_hit.tokens
            assert "the load for request" in reader.log()  # until the speed was known
            failed = reader.log().count("the load for request")
            reader.forget()
            assert reader.ask(prompts[0]).cached == 0
            assert reader.log().count("the load for request") == failed
            eventually(lambda: node.count("tokens_missed.too_slow"))
            eventually(lambda: node.count("pages_shed.backend"))
        reader.forget()
        assert eventually(lambda: reader.forget() or reader.ask(prompts[1]).cached, 60) == 1024


def test_a_vllm_ascend_config_works_with_only_the_module_path_added(start, hosts, folder):
    """There is no served node, and the engines' hosts contribute all of the store's memory."""
    from ascend_store_mooncake import MooncakeDriver

    master = MooncakeDriver.servers(folder, network.SWITCH, 0)
    master.members = master.members[:1]
    config = {"metadata_server": "P2PHANDSHAKE", "protocol": "tcp", "device_name": ""}
    config |= {"master_server_address": master.url[11:], "global_segment_size": "64MB"}
    (folder / "mooncake.json").write_text(json.dumps(config))
    transfer = {
        "kv_connector": "AscendStoreConnector",
        "kv_connector_module_path": "ascend_store.engines.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"lookup_rpc_port": "1", "use_layerwise": True},
    }
    model = models.save(folder / "model", "llama")
    with master, Nodes(folder / "pool1") as first, Nodes(folder / "pool2") as second:
        env = {"MOONCAKE_CONFIG_PATH": str(folder / "mooncake.json")}
        env |= {"ASCEND_STORE_MEMORY": "64MiB", "ASCEND_STORE_LOOKUP_TIMEOUT": "10"}
        writer, reader = (
            start(model, host, transfer, env=env | {"ASCEND_STORE_DIR": str(nodes.dir)})
            for host, nodes in zip(hosts, (first, second), strict=True)
        )
        reader.ask(tokens(200, 1))
        own_hit = compute(writer, tokens(1000), 896)
        first.settled()
        assert reader.ask(tokens(1000)) == own_hit
        assert [nodes.status()["lent_bytes"] for nodes in (first, second)] == [64 << 20] * 2
        assert (second.status()["embedded"], second.count("pages_fetched.backend")) == (True, 7)
