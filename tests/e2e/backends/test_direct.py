"""Test direct transfer to real Mooncake, from bare ranks and from real vLLM engines."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import pytest

from ascend_store.core.reasons import Reason
from ascend_store.node.tiers.layout_registry import FRESH_S
from ascend_store_mooncake import MooncakeDriver
from tests.support import models
from tests.support.backends.two_hosts import PATIENT, compute
from tests.support.direct import Apart
from tests.support.fakes.memory_tier import chain
from tests.support.models import tokens
from tests.support.nodes import Nodes, eventually
from tests.support.vllm.engine import Engine, connector


@pytest.fixture
def servers(tmp_path):
    with MooncakeDriver.servers(tmp_path, "127.0.0.1", 256 << 20) as running:
        yield running


@pytest.fixture
def node(nodes, servers):
    """Provide a node whose client is Mooncake's `rpc_only`, which runs without an NPU."""
    nodes.serve(backend=f"{servers.url}?protocol=ascend")
    nodes.settled()
    return nodes


@pytest.fixture
def plain(tmp_path, servers):
    with Nodes(tmp_path / "plain") as nodes:
        nodes.serve(backend=servers.url)
        nodes.settled()
        yield nodes


@pytest.fixture
def start(tmp_path, servers):
    with ExitStack() as stack:

        def start(model, nodes, settings=(), **options):
            given = PATIENT | {"backend": servers.url, "staging_memory": "64MiB"} | dict(settings)
            log = tmp_path / f"{nodes.dir.name}.log"
            stack.callback(lambda: print(log.read_text()[-5000:]))
            engine = Engine(model, connector(nodes.dir, **given), log=log, **options)
            return stack.enter_context(closing(engine))

        yield start


def test_the_ascend_protocol_selects_direct_transfer_and_a_build_without_it_is_an_outage(
    node, capfd
):
    with Apart(node, transfer="auto") as client:
        keys = chain("a", 1)
        assert client.save(keys) is Reason.BACKEND_DOWN
        eventually(lambda: any("npu build" in rank["error"] for rank in node.status()["direct"]))
        assert client.find(keys).error is Reason.BACKEND_DOWN
    assert "Unsupported transport ascend" in capfd.readouterr().err


def test_gets_from_a_stopped_owner_retire_their_staging(node, servers):
    owner, keys = servers.members[1].process, chain("a", 16)
    with Apart(node, backend=servers.url, size_bytes=1 << 20, staging_memory="32MiB") as client:
        assert client.save(keys) is None
        eventually(lambda: node.count("pages_written.direct") == 16)
        assert client.load(keys) is None
        owner.send_signal(signal.SIGSTOP)
        assert client.load(keys) is Reason.BACKEND_DOWN
        eventually(lambda: node.status()["direct"][0]["retired_bytes"])
        assert client.find(keys).error is Reason.BACKEND_DOWN  # though the master lists them
        owner.send_signal(signal.SIGCONT)
        others = (chain(i, 32) for i in range(10_000))

        def hits_are_back():
            pages = next(others)
            client.save(pages)
            eventually(lambda: not node.status()["direct"][0]["backlog_bytes"])
            return client.load(pages) is None

        eventually(hits_are_back, timeout_s=60)
    assert node.count("pages_corrupt.direct") == 0


def test_a_client_in_an_engine_contributes_a_segment_and_leaves_the_process_unchanged(tmp_path):
    """This runs over TCP, with the calls that the `ascend` protocol makes."""
    code = """if True:
        import mmap, os, signal, sys, time
        from ascend_store.backend import Result, Threads
        from ascend_store.backend.conformance import Client, new_values
        from ascend_store_mooncake import MooncakeDriver

        signal.signal(signal.SIGTERM, lambda *_: print("the engine's own handler", flush=True))
        driver = MooncakeDriver(sys.argv[1], {})
        backend = Threads(1, "").submit(lambda: driver.connect_in_engine(2, 0, 64 << 20)).result()
        client, values = Client.register(backend, mmap.mmap(-1, 4 << 20)), new_values(1 << 20)
        assert client.put(values) == client.get(values) == [Result.OK]
        assert "MC_FORCE_TCP" not in os.environ
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.2)
    """
    master = MooncakeDriver.servers(tmp_path, "127.0.0.1", 0)
    master.members = master.members[:1]
    with master:
        command = [sys.executable, "-c", code, master.url]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (ended.returncode, "own handler" in ended.stdout) == (0, True), ended.stderr


def test_direct_and_node_engines_share_pages_through_backend_faults(
    start, node, plain, servers, tmp_path
):
    model = models.save(tmp_path / "model", "qwen3next")
    direct = start(model, node, {"transfer": "direct", "lookup_timeout": 2})
    other = start(model, plain, {"lookup_timeout": 2})
    prompts = (tokens(1000, seed) for seed in range(1000))

    def hit(writer, reader):
        own_hit = compute(writer, prompt := next(prompts), 768)
        plain.settled()
        answer = reader.ask(prompt)
        assert answer.tokens == own_hit.tokens
        return answer == own_hit

    def both_ways():
        eventually(lambda: hit(other, direct), timeout_s=90)
        eventually(lambda: hit(direct, other), timeout_s=90)

    both_ways()
    assert node.count("bytes_fetched.direct") and plain.count("pages_fetched.backend")
    for fault, cure in [
        (lambda: servers.signal(signal.SIGSTOP), lambda: servers.signal(signal.SIGCONT)),
        (servers.kill, servers.start),
    ]:
        cold = other.ask(prompt := next(prompts))
        plain.settled()
        missed = node.count("tokens_missed.not_stored")
        fault()
        assert direct.ask(prompt) == cold
        assert node.count("tokens_missed.not_stored") == missed
        cure()
        both_ways()
    assert sum(node.count(f"tokens_missed.backend_{how}") for how in ("down", "late")) >= 2 * 768
    assert (node.status()["used_bytes"], node.count("outages.direct") > 0) == (0, True)

    servers.signal(signal.SIGSTOP)
    direct.ask(next(prompts))  # its save is left inside the library
    direct.close()
    assert direct.process.exitcode == 0


def test_two_direct_ranks_whose_loads_must_not_fail_share_with_one_rank(
    start, node, plain, tmp_path
):
    model = models.save(tmp_path / "model", "llama")
    settings = {"transfer": "direct", "on_load_failure": "fail"}
    direct = start(model, node, settings, dtype="float32", in_process=False, tensor_parallel_size=2)
    other = start(model, plain, dtype="float32")
    for seed, (writer, reader) in enumerate([(direct, other), (other, direct)]):
        own_hit = compute(writer, prompt := tokens(1000, seed), 896)
        plain.settled()
        eventually(lambda: node.count("pages_written.direct") >= 14)
        time.sleep(FRESH_S)  # the reader's node may have read the directory just before the writer
        answer = reader.ask(prompt)
        assert (answer.cached, answer.tokens) == (896, own_hit.tokens)
        assert answer.logprobs == pytest.approx(own_hit.logprobs, abs=0.001)
    assert [rank["state"] for rank in node.status()["direct"]] == ["up", "up"]
    assert node.status()["used_bytes"] == 0
