"""Test P/D transfer through the pool between real SGLang servers."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from ascend_store.backend.driver import find_driver
from tests.support import admin
from tests.support.models import tokens
from tests.support.nodes import Nodes, eventually
from tests.support.serving import spare_port
from tests.support.sglang import other_releases
from tests.support.sglang.pair import DECODE, Pair, new_room, options
from tests.support.sglang.server import OPTIONS, STATES, Server, with_letters
from tests.support.sglang.storage import cached, fill, from_storage, is_same, pooled, settled, up

CHUNKS = ("--chunked-prefill-size", "128")
PATIENT = {"ASCEND_STORE_HANDOVER_TIMEOUT": "120s", "ASCEND_STORE_TIER_TIMEOUT": "60s"}
KV_BYTES_PER_TOKEN = 4 * 2 * 2 * 32 * 4


def on(node, **env):
    return {"ASCEND_STORE_DIR": str(node.dir), **PATIENT, **env}


def assert_same(answer, expected):
    assert (answer["output_ids"], answer["text"]) == (expected["output_ids"], expected["text"])
    assert is_same(answer, expected)


def assert_empty(*nodes):
    eventually(lambda: not any(node.status()["used_bytes"] for node in nodes), timeout_s=60)


def wait_in_queue(server, queue):
    def is_there():
        (load,) = json.loads(server.fetch("/v1/loads"))["loads"]
        return load["disaggregation"][f"{queue}_queue_reqs"]

    eventually(is_there, timeout_s=120)


class Site:
    """Two nodes that share a Redis. A prefill and a decode server use one, and `far` the other."""

    def __init__(self, stack, folder, llama):
        self.redis = stack.enter_context(
            find_driver("redis").servers(folder, "127.0.0.1", 256 << 20)
        )
        self.nodes = [stack.enter_context(Nodes(folder / name)) for name in ("near", "far")]
        port, self.servers = spare_port(), []

        def start(*given, **env):
            log = folder / f"server{len(self.servers)}.log"
            self.servers.append(server := Server(llama, log, *given, **env))
            stack.callback(server.close)
            return server

        for node in self.nodes:
            node.serve(backend=self.redis.url, env=PATIENT)
        near, far = map(on, self.nodes)
        self.alone = start()
        prefill = start(*options("prefill", port), *CHUNKS, **near)
        self.pair = Pair(prefill, start(*options("decode", port), **near), port)
        with_cache = "--disaggregation-decode-enable-radix-cache"
        self.far = Pair(prefill, start(*options("decode", port), with_cache, **far), port)
        for server in self.servers:
            server.wait_until_up()  # which takes a warm-up through SGLang's fake transfer
        for node in self.nodes:
            node.settled()

    def assert_serves(self, prompt):
        assert_same(self.pair.generate(prompt), self.alone.generate(prompt))
        assert_empty(*self.nodes)


class TestOneSite:
    """These tests share one site. The last ones kill its servers."""

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, tmp_path_factory, model):
        with ExitStack() as stack:
            yield Site(stack, tmp_path_factory.mktemp("site"), model("llama"))

    @pytest.fixture
    def site(self, servers):
        yield servers
        for server in servers.servers:
            print(f"--- {server.port}\n{server.log()[-3000:]}")

    @pytest.mark.parametrize("length", [1, 16, 17, 300])
    def test_a_prefill_decode_pair_generates_the_same_text_as_one_server(self, site, length):
        site.assert_serves(tokens(length, seed=length))
        assert not site.nodes[0].count("pages_fetched.backend")

    def test_concurrent_requests_and_requests_with_a_cached_prefix_transfer_correctly(self, site):
        prompts = [tokens(160, seed=1) + tokens(7 * i, seed=i) for i in range(6)]
        answers = [site.pair.start(prompt)[1] for prompt in prompts]
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_same(answer.result(), site.alone.generate(prompt))
        assert site.pair.generate(prompts[3])["meta_info"]["cached_tokens"] >= 160
        assert_empty(*site.nodes)

    def test_the_metrics_count_each_pd_transfer(self, site):
        def read():
            names = ["total_mb_sum", "latency_ms_count", "speed_gb_s_count", "bootstrap_ms_count"]
            return [site.pair.prefill.metric(f"sglang:kv_transfer_{name}") for name in names]

        before = read()
        site.pair.generate(tokens(256, seed=2))
        megabytes, *counts = (now - then for now, then in zip(read(), before, strict=True))
        assert megabytes * 2**20 == pytest.approx(256 * KV_BYTES_PER_TOKEN, abs=4096)
        assert counts == [1, 1, 1]

    def test_across_nodes_only_what_decode_lacks_goes_through_the_backend(self, site):
        prompt, fetched = tokens(320, seed=3), []
        for turn in (prompt, prompt + tokens(32, seed=4)):
            before = site.nodes[1].count("bytes_fetched.backend")
            assert_same(site.far.generate(turn), site.alone.generate(turn))
            fetched.append(site.nodes[1].count("bytes_fetched.backend") - before)
        assert [size // KV_BYTES_PER_TOKEN for size in fetched] == [320, 32]
        assert_empty(*site.nodes)

    @pytest.mark.parametrize("first", ["prefill", "decode"])
    def test_an_abort_reaches_the_other_server(self, site, first):
        pair, room, prompt = site.pair, new_room(), tokens(100, seed=5)
        one, other = pair[:2] if first == "prefill" else pair[1::-1]
        aborted = pair.ask(one, prompt, room)
        wait_in_queue(one, "prefill_bootstrap" if first == "prefill" else "decode_transfer")
        one.fetch("/abort_request", json.dumps({"rid": str(room)}).encode())
        assert "abort" in aborted.result().lower()
        assert f"the {first} server aborted the request" in pair.ask(other, prompt, room).result()
        site.assert_serves(prompt)

    def test_a_room_with_two_prompts_or_no_number_is_refused(self, site):
        pair, room = site.pair, new_room()
        answers = [pair.ask(pair[i], tokens(40, seed=i), room) for i in range(2)]
        assert all("two different prompts" in answer.result() for answer in answers)
        assert "other than 0" in pair.ask(pair.decode, tokens(40), 0).result()

    def test_a_dead_node_fails_both_servers_and_a_new_one_serves(self, site):
        site.nodes[0].kill()
        for answer in site.pair.start(tokens(50, seed=6)):
            assert "node_down on the prefill server" in answer.result()
        site.nodes[0].serve()
        site.assert_serves(tokens(50, seed=6))

    def test_servers_with_different_weights_refuse_transfers_until_both_have_the_same_version(
        self, site, model
    ):
        prompt, update = tokens(90, seed=7), {"model_path": model("llama", 1)}
        update["weight_version"], before = "2", site.alone.generate(prompt)
        assert site.pair.decode.update("/update_weights_from_disk", update)["success"]
        for answer in site.pair.start(prompt):
            assert "differ in weights" in answer.result()
        for server in (site.pair.prefill, site.far.decode, site.alone):
            assert server.update("/update_weights_from_disk", update)["success"]
        assert site.alone.generate(prompt)["output_ids"] != before["output_ids"]
        site.assert_serves(prompt)

        site.pair.decode.update(
            "/update_weights_from_disk", update | {"model_path": model("llama")}
        )
        for answer in site.pair.start(prompt):
            assert "differ in the digest of the weights" in answer.result()
        site.pair.decode.update("/update_weights_from_disk", update)

    def test_the_death_of_decode_fails_prefill_and_frees_the_pages(self, site):
        far, room, prompt = site.far, new_room(), tokens(200, seed=8)
        lost = far.ask(far.decode, prompt, room)
        wait_in_queue(far.decode, "decode_transfer")
        with site.nodes[1].stalled():
            answer = far.ask(far.prefill, prompt, room)
            eventually(lambda: site.nodes[0].status()["used_bytes"], timeout_s=120)
            far.decode.signal(signal.SIGKILL)
            assert "the decode server is gone" in answer.result()
        assert lost.exception() is not None
        site.assert_serves(prompt)

    def test_the_death_of_prefill_fails_decode(self, site):
        pair, room, prompt = site.pair, new_room(), tokens(200, seed=9)
        with site.nodes[0].stalled():
            answer, lost = (pair.ask(server, prompt, room) for server in pair[1::-1])
            wait_in_queue(pair.prefill, "prefill_inflight")
            pair.prefill.signal(signal.SIGKILL)
            assert f"the prefill server at 127.0.0.1:{pair.port} is gone" in answer.result()
        assert lost.exception() is not None
        assert "cannot be reached" in pair.ask(pair.decode, prompt, new_room()).result()
        assert_empty(*site.nodes)


@pytest.mark.parametrize(
    ("name", "prefill_tp", "decode_tp"), [("window", 2, 1), ("mla", 1, 2), ("mamba", 1, 1)]
)
def test_other_caches_and_tp_sizes_transfer_the_right_bytes(
    start, node, tmp_path, name, prefill_tp, decode_tp
):
    """The first transfer runs while the prefill server is still hashing its weight files."""

    def server(*given, **more):
        return start(name, *given, *(STATES if name == "mamba" else ()), **on(node), **more)

    port, alone, ready = spare_port(), server(), tmp_path / "ready"
    slow = {"prepare": other_releases.with_a_slow_disk, "DISK_READY": str(ready)}
    prefill = server(*options("prefill", port), *CHUNKS, "--tp-size", prefill_tp, **slow)
    decode = server(*options("decode", port), "--tp-size", decode_tp)
    pair = Pair(prefill.wait_until_up(hashed=False), decode.wait_until_up(), port)
    for prompt in (tokens(300), tokens(40, seed=1)):
        assert_same(pair.generate(prompt), alone.wait_until_up().generate(prompt))
        ready.touch()
        prefill.wait_until_hashed()
    assert_empty(node)
    for server in pair[:2]:
        server.update("/update_weight_version", {"new_version": "2"})
    assert_same(pair.generate(prompt), alone.generate(prompt))


def test_decode_saves_no_kv_that_is_fake_or_outdated(start, node, model):
    from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST

    port, offload = spare_port(), "--disaggregation-decode-enable-offload-kvcache"
    decode, with_cache = options("decode", port), "--disaggregation-decode-enable-radix-cache"
    storage = [each for each in pooled(node) if each != "--enable-hierarchical-cache"]
    prefill, caching, offloading, reader = up(
        start("llama", *options("prefill", port), **on(node)),
        start("llama", *decode, with_cache, *pooled(node), **on(node)),
        start("llama", *decode, offload, *storage, **on(node)),
        start("llama", *pooled(node)),
    )

    def num_stored(prompt, writer):
        writer.forget()
        settled(node)
        reply = reader.generate(prompt)
        reader.forget()
        return from_storage(reply)

    fill(reader, prompt := tokens(64))
    output = offloading.generate(prompt, 40, bootstrap_host=FAKE_BOOTSTRAP_HOST, bootstrap_room=5)
    assert num_stored(prompt + output["output_ids"], offloading) == 64
    output = Pair(prefill, offloading, port).generate(prompt, 40)
    assert num_stored(prompt + output["output_ids"], offloading) == 96

    pair, prompt = Pair(prefill, caching, port), tokens(200, seed=1)
    pair.generate(prompt)
    assert num_stored(prompt, caching) == 192

    # The prefill server has no storage backend, so it learns of an invalidation only from decode.
    with admin.client(node) as client:
        client.invalidate(model=str(model("llama")))
    assert cached(pair.start(prompt)[0].result()) == 192
    assert num_stored(prompt, caching) == 0
    assert cached(pair.start(prompt)[0].result()) == 0
    pair.generate(other := tokens(200, seed=3))
    assert num_stored(other, caching) == 192

    update = {"model_path": model("llama", 1), "weight_version": "2"}
    for server in (prefill, caching, reader):
        server.update("/update_weights_from_disk", update | {"flush_cache": server is not prefill})
    pair.generate(prompt)
    assert num_stored(prompt, caching) == 0
    prefill.forget()
    pair.generate(prompt := tokens(200, seed=2))
    assert num_stored(prompt, caching) == 192


def test_what_is_not_supported_stops_the_server_by_name(start, node):
    backend = f"redis://127.0.0.1:{spare_port()}"
    direct = on(node, ASCEND_STORE_TRANSFER="direct", ASCEND_STORE_BACKEND=backend)
    server = start("llama", *options("decode", spare_port()), **direct)
    eventually(lambda: not server.process.is_alive(), timeout_s=400)
    assert "ascend_store does not support direct transfer" in server.log()


def test_the_prefill_decode_example_runs(nodes, model, tmp_path):
    """Run the example as a user would, with spawned processes and an embedded node."""
    example = Path(__file__).parents[3] / "examples" / "sglang_prefill_decode.py"
    command = [sys.executable, example, "--model", with_letters(model("llama"), tmp_path / "model")]
    command += ["--ports", spare_port(), spare_port(), "--bootstrap-port", spare_port()]
    command += [*OPTIONS.split(), *DECODE.split(), "--context-length", 4096]
    env = os.environ | on(nodes, ASCEND_STORE_MEMORY="64MiB")
    printed = subprocess.check_output(list(map(str, command)), env=env, text=True)
    length, megabytes = re.search(r"^(\d+) tokens, (\S+) MiB .*: '.+'", printed, re.M).groups()
    assert float(megabytes) == pytest.approx(int(length) * KV_BYTES_PER_TOKEN / 2**20, abs=0.1)
