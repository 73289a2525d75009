"""Test real SGLang servers with the pool behind their hierarchical cache."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from ascend_store.v1 import admin_pb2 as pb
from tests.support import admin
from tests.support.cli import Cli
from tests.support.models import TOOL_CALL_TOKEN, tokens
from tests.support.nodes import Nodes, eventually
from tests.support.serving import spare_port
from tests.support.sglang import other_releases
from tests.support.sglang.server import HICACHE, OPTIONS, STATES, Server, with_letters
from tests.support.sglang.storage import (
    PATIENCE_S,
    cached,
    fill,
    from_storage,
    hit,
    is_same,
    pooled,
    settled,
    up,
)


@contextmanager
def busy(server, prompt):
    """Keep one request running, so that SGLang cannot flush its caches."""
    steps = server.metric("sglang:realtime_tokens_total", mode="decode")
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(server.generate, prompt, 1900 - len(prompt), rid="busy")
        try:
            eventually(
                lambda: server.metric("sglang:realtime_tokens_total", mode="decode") > steps,
                PATIENCE_S,
            )
            yield
            assert not running.done()
        finally:
            server.fetch("/abort_request", b'{"rid": "busy"}')


class TestDense:
    """Test one server with TP 1 and one with TP 2, on two copies of the same weight files."""

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, model, tmp_path_factory):
        folder = tmp_path_factory.mktemp("dense")
        (folder / "copy").symlink_to(model("llama"))
        events = {"publisher": "zmq", "bind": True, "endpoint": f"ipc://{folder}/events"}
        with ExitStack() as stack:
            nodes = stack.enter_context(Nodes(folder / "pool"))
            nodes.serve()
            servers = []
            for name, path, options in (
                ("one", model("llama"), ["--kv-events-config", json.dumps(events)]),
                ("two", folder / "copy", ["--tp-size", "2"]),
            ):
                options += [*pooled(nodes, engine_name=name), "--served-model-name", "tiny"]
                options += ["--enable-streaming-session"]
                prepare = other_releases.with_new_features
                servers.append(Server(path, folder / f"{name}.log", *options, prepare=prepare))
                stack.callback(lambda server=servers[-1]: print(server.log()[-6000:]))
                stack.callback(servers[-1].close)
            one, two = up(*servers)
            client = stack.enter_context(admin.client(nodes))
            yield SimpleNamespace(one=one, two=two, nodes=nodes, client=client, events=events)

    def test_each_hits_what_the_other_computed(self, rig):
        for seed, (writer, reader) in enumerate([(rig.one, rig.two), (rig.two, rig.one)]):
            prompt = tokens(200, seed)
            expected = fill(writer, prompt)
            settled(rig.nodes)
            hit(reader, prompt, expected, 192)
            hit(writer, prompt, expected, 192)

    def test_a_salt_or_an_extra_key_isolates_prompts(self, rig):
        prompt = tokens(100, seed=2)
        fill(rig.one, prompt)
        for fields in ({"cache_salt": "a"}, {"extra_key": "a"}):
            expected = fill(rig.two, prompt, **fields)
            settled(rig.nodes)
            hit(rig.one, prompt, expected, 96, **fields)

    def test_a_recording_has_each_answers_length_and_finish_reason(self, rig, tmp_path):
        def ending_with(token):
            return {"stop_token_ids": [token], "logit_bias": {str(token): 100}, "temperature": 0}

        with Cli(rig.nodes.dir).recording(file := tmp_path / "trace.jsonl"):
            rig.two.generate(tokens(100, "a call"), sampling_params=ending_with(TOOL_CALL_TOKEN))
            rig.two.generate(tokens(100, "a stop"), sampling_params=ending_with(7))
            rig.two.generate(tokens(100, "a limit"), max_tokens=3)
            rig.two.generate(tokens(100, "time for the last report"))
        lines = list(map(json.loads, file.read_text().splitlines()))[:-1]
        answers = [(line["output_length"], line["finish_reason"]) for line in lines]
        assert answers == [(1, "tool_calls"), (1, "stop"), (3, "length")]

    def test_status_and_explain_report_both_servers(self, rig):
        prompt, cli = tokens(300, seed=3), Cli(rig.nodes.dir)
        fill(rig.one, prompt[:200], max_tokens=1)
        settled(rig.nodes)
        rig.two.generate(prompt[:70], max_tokens=1)
        reply = rig.two.generate(prompt, rid="asked")
        rig.two.forget()
        assert from_storage(reply) == 128
        (told,) = cli.json("explain", "--request", "asked")["explanations"]
        assert (told["engine"], told["local_tokens"], told["hit_tokens"]) == ("two", 64, 128)
        assert [(m["reason"], m["num_tokens"]) for m in told["misses"]] == [("not_stored", 96)]

        engines = [each for each in rig.nodes.status()["engines"] if each["role"] == "sglang"]
        assert sorted((e["name"], e["model"]) for e in engines) == [
            ("one", "tiny"),
            ("two", "tiny"),
        ]
        assert engines[0]["namespace"] == engines[1]["namespace"]
        (node,) = rig.client.status().nodes
        assert sorted(engine.name for engine in node.engines) == ["one", "two"]
        settled(rig.nodes)
        (place,) = rig.client.locate(pb.Prompt(model="tiny", token_ids=prompt)).locations
        assert place.hit_tokens == 288

    def test_sglangs_metrics_and_the_nodes_agree(self, rig):
        def counts():
            return [
                rig.one.metric("sglang:cached_tokens_total", cache_source="storage"),
                rig.one.metric("sglang:prefetched_tokens_total"),
                rig.one.metric("sglang:prefetch_pgs_sum") * 16,
                next(e for e in rig.nodes.status()["engines"] if e["name"] == "one")["counts"].get(
                    "tokens_hit", 0
                ),
            ]

        def agree():
            rig.one.generate([5], max_tokens=1)  # SGLang gathers stats when it makes a step
            now = counts()
            return len(set(now)) == 1 and now

        prompt, before = tokens(200, seed=4), eventually(agree, PATIENCE_S)[0]
        expected = fill(rig.two, prompt)
        settled(rig.nodes)
        hit(rig.one, prompt, expected, 192)
        assert eventually(agree, PATIENCE_S)[0] == before + 192

    def test_kv_events_announce_pages_from_the_pool(self, rig):
        prompt, events = tokens(100, seed=5), []

        def heard():
            while socket.poll(0):
                events.extend(msgspec.msgpack.decode(socket.recv_multipart()[-1])[1])
            return events

        def stored(medium):
            own = [e for e in heard() if e["type"] == "BlockStored" and e["medium"] == medium]
            return [token for event in own for token in event["token_ids"]][:96]

        expected = fill(rig.two, prompt)
        settled(rig.nodes)
        with zmq.Context() as context, context.socket(zmq.SUB) as socket:
            socket.subscribe("")
            socket.connect(rig.events["endpoint"])
            eventually(lambda: rig.one.forget() or heard(), PATIENCE_S)
            hit(rig.one, prompt, expected, 96)
            eventually(lambda: stored("CPU_PINNED") == stored("GPU") == prompt[:96], PATIENCE_S)

    def test_the_operator_can_switch_a_server_off_and_invalidate(self, rig):
        prompt = tokens(100, seed=6)
        expected = fill(rig.one, prompt)
        settled(rig.nodes)
        rig.client.set_mode(pb.MODE_OFF, "two")
        hit(rig.two, prompt, expected, 0)
        rig.client.set_mode(pb.MODE_ON, "two")
        hit(rig.two, prompt, expected, 96)
        rig.client.invalidate(model="tiny")
        hit(rig.two, prompt, expected, 0)
        settled(rig.nodes)
        hit(rig.one, prompt, expected, 96)

    def test_a_busy_server_serves_and_saves_no_kv_from_before_an_invalidation(self, rig):
        computed, loaded, running = (tokens(100, seed) for seed in (10, 11, 12))
        fill(rig.one, loaded)
        settled(rig.nodes)
        expected = rig.two.generate(computed)
        assert from_storage(rig.two.generate(loaded)) == 96
        with busy(rig.two, running):
            rig.client.invalidate(model="tiny")
            assert cached(rig.two.generate(loaded, max_tokens=1)) == 0
            assert cached(rig.two.generate(computed, max_tokens=1)) == 0
            assert cached(rig.two.generate(computed, max_tokens=1)) == 96

            # The server still shares later requests, in both directions, and they are found by
            # tokens.
            prompt = pb.Prompt(model="tiny", token_ids=computed)
            eventually(lambda: rig.client.locate(prompt).locations, PATIENCE_S)
            settled(rig.nodes)
            hit(rig.one, computed, expected, 96)
            fill(rig.one, later := tokens(100, seed=13))
            settled(rig.nodes)
            assert from_storage(rig.two.generate(later, max_tokens=1)) == 96
        eventually(lambda: rig.nodes.count("saves_dropped.invalidated"), PATIENCE_S)
        rig.two.forget()
        fill(rig.one, running)

    def test_an_idle_server_flushes_itself_after_an_invalidation(self, rig):
        prompt = tokens(100, seed=14)
        rig.one.generate(prompt)
        rig.client.invalidate(model="tiny")
        num_flushes = rig.one.log().count("Cache flushed")
        expected = rig.one.generate(prompt)
        assert cached(expected) == 0
        eventually(lambda: rig.one.log().count("Cache flushed") > num_flushes, PATIENCE_S)
        settled(rig.nodes)
        hit(rig.one, prompt, expected, 96)

    def test_a_streaming_session_keeps_no_kv_from_before_an_invalidation(self, rig):
        def turn(seed):
            return cached(rig.one.generate(tokens(40, seed), session_params={"id": session}))

        session = rig.one.post("/open_session", {"capacity_of_str_len": 9999, "streaming": True})
        assert turn(15) == 0 and turn(16) >= 40
        rig.client.invalidate(model="tiny")
        assert turn(17) == 0 and turn(18) >= 120
        rig.one.fetch("/close_session", json.dumps({"session_id": session}).encode())
        rig.one.forget()
        rig.two.generate([5], max_tokens=1)
        rig.two.forget()

    def test_a_request_that_must_not_be_stored_may_hit_and_leaves_nothing(self, rig):
        action = {"action_id": "a", "action_version": "1", "action_type": "ascend-store"}
        hints = {"protocol_version": "1", "message_id": "m"}
        hints["actions"] = [action | {"payload": {"Store": False}}]
        prompt = tokens(200, seed=19)
        fill(rig.two, prompt[:100], max_tokens=1)
        settled(rig.nodes)
        expected = rig.one.generate(prompt, kv_hints=hints)
        assert from_storage(expected) == 96
        rig.one.forget()
        settled(rig.nodes)
        hit(rig.two, prompt, expected, 96)

    def test_a_withheld_request_uses_the_servers_own_cache_and_not_the_pool(self, rig):
        """No model with media runs here, so the client brings the tag that the server would add."""
        prompt, tag = tokens(100, seed=20), {"extra_key": "|ascend_store=withheld"}
        num_pages = settled(rig.nodes)["pages"]
        rig.two.generate(prompt, **tag)
        assert cached(fill(rig.two, prompt, **tag)) == 96
        fill(rig.two, prompt, **tag)
        assert settled(rig.nodes)["pages"] == num_pages

    def test_every_byte_is_checked_after_an_unknown_request(self, rig):
        prompt = tokens(100, seed=21)
        expected = fill(rig.one, prompt)
        settled(rig.nodes)
        rig.two.update("/dumper/nothing", {})
        hit(rig.two, prompt, expected, 96)
        rig.two.update("/dumper/negate", {})
        fill(rig.two, prompt)
        rig.two.update("/dumper/negate", {})
        hit(rig.two, prompt, expected, 96)

    def test_no_older_page_is_served_after_an_update(self, rig, model):
        def update(server, seed, **fields):
            body = {"model_path": model("llama", seed), **fields}
            assert server.update("/update_weights_from_disk", body)["success"]

        prompt = tokens(100, seed=7)
        old = fill(rig.one, prompt)
        update(rig.two, 1)
        new = fill(rig.two, prompt)
        assert not is_same(old, new)
        settled(rig.nodes)
        hit(rig.one, prompt, old, 96)
        hit(rig.two, prompt, new, 96)
        update(rig.one, 1)
        assert is_same(fill(rig.one, prompt), new)

        # An update without a flush leaves stale KV behind. Nothing computed from it is saved.
        longer = prompt + tokens(100, seed=8)
        update(rig.two, 0)
        expected = fill(rig.two, longer)
        rig.one.generate(prompt)
        update(rig.one, 0, weight_version="2", flush_cache=False)
        assert not is_same(rig.one.generate(longer), expected)
        rig.one.forget()
        eventually(lambda: rig.nodes.count("saves_dropped.stale"), PATIENCE_S)
        fill(rig.one, prompt)
        settled(rig.nodes)
        hit(rig.one, longer, expected, 96)


def test_servers_share_only_equal_weights_under_one_version(node, start, model):
    one, other = up(start("window", *pooled(node)), start(model("window", 1), *pooled(node)))
    prompt = tokens(200)
    expected = fill(one, prompt)
    assert not is_same(fill(other, prompt), expected)
    for server in (one, other):
        server.update("/update_weight_version", {"new_version": "1"})
        fill(server, prompt)

    body = {"model_path": model("window"), "weight_version": "1"}
    assert other.update("/update_weights_from_disk", body)["success"]
    settled(node)
    hit(other, prompt, expected, 192)


def test_a_sliding_window_is_shared_once_the_weight_files_are_hashed(node, start, tmp_path):
    ready = tmp_path / "ready"
    slow = {"prepare": other_releases.with_a_slow_disk, "DISK_READY": str(ready)}
    writer, reader = start("window", *pooled(node)), start("window", *pooled(node), **slow)
    prompt = tokens(300)
    expected = fill(writer.wait_until_up(), prompt)
    num_pages = settled(node)["pages"]
    hit(reader.wait_until_up(hashed=False), prompt, expected, 0)
    fill(reader, tokens(100, seed=1))
    assert settled(node)["pages"] == num_pages
    for count in ("tokens_missed", "saves_dropped"):
        eventually(lambda count=count: node.count(f"{count}.hashing_weights"), PATIENCE_S)

    ready.touch()
    reader.wait_until_hashed()
    hit(reader, prompt, expected, 288)
    assert {"sglang"} == {engine["role"] for engine in node.status()["engines"]}


def test_mla_is_stored_once_and_read_at_any_tp_size(node, start):
    two, one = up(start("mla", *pooled(node), "--tp-size", "2"), start("mla", *pooled(node)))
    prompt = tokens(200)
    expected = fill(two, prompt, max_tokens=4)
    status, payload = settled(node), 192 * 2 * (64 + 64) * 4  # tokens, layers, latent and rope
    assert status["pages"] == 12 and payload < status["used_bytes"] < 1.5 * payload
    hit(one, prompt, expected, 192, max_tokens=4)
    hit(two, prompt, expected, 192, max_tokens=4)


def test_a_model_with_state_in_the_mamba_pool_hits(node, start):
    writer, reader = up(*(start("mamba", *pooled(node), *STATES) for _ in range(2)))
    prompt = tokens(110)
    writer.generate(prompt[:108], max_tokens=1)
    expected = fill(writer, prompt)  # its own hit: a state is rounded, so a cold run differs
    assert expected["meta_info"]["cached_tokens"] == 108
    settled(node)
    hit(reader, prompt, expected, 108)


def test_a_server_outlives_its_nodes(nodes, start):
    server = start("llama", *pooled(nodes, lookup_timeout="1s", transfer_timeout="1s"))
    prompt = tokens(100)
    expected = fill(server.wait_until_up(), prompt)

    def hits():
        reply = server.generate(prompt)
        server.forget()
        assert is_same(reply, expected)
        return from_storage(reply) == 96

    nodes.serve()
    eventually(hits, PATIENCE_S)
    with nodes.stalled():
        hit(server, prompt, expected, 0)
    eventually(hits, PATIENCE_S)
    for reason in ("node_down", "node_late"):
        eventually(lambda reason=reason: nodes.count(f"tokens_missed.{reason}") >= 96, PATIENCE_S)
    nodes.kill()
    hit(server, prompt, expected, 0)
    nodes.serve()
    eventually(hits, PATIENCE_S)


def test_the_hicache_example_runs(nodes, model, tmp_path):
    """Run the example as a user would, with spawned processes and an embedded node."""
    folder = with_letters(model("llama"), tmp_path / "model")
    example = Path(__file__).parents[3] / "examples" / "sglang_hicache.py"
    command = [sys.executable, example, "--model", folder, "--port", str(spare_port())]
    command += [*OPTIONS.split(), *HICACHE.split(), "--context-length", "4096"]
    settings = {"DIR": nodes.dir, "MEMORY": "64MiB", "LOOKUP_TIMEOUT": 60, "TRANSFER_TIMEOUT": 60}
    env = {f"ASCEND_STORE_{name}": str(value) for name, value in settings.items()}
    printed = subprocess.check_output(command, env=os.environ | env, text=True)
    first, second = re.findall(r"^(\d+) of (\d+) tokens from the pool: (.+)", printed, re.MULTILINE)
    assert (first[0], int(second[0])) == ("0", (int(second[1]) - 1) // 16 * 16)
    assert int(second[0]) > 2000 and first[2] == second[2] != "''"
