"""Cause each miss reason under real vLLM, and read it with the command line and with grpcurl.

The two engines are shared, and each test has a node of its own.
"""

import itertools
import json
import socket
import socketserver
import threading
import time
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from urllib.parse import urlsplit

import pytest
import redis

from ascend_store.backend.driver import find_driver
from ascend_store.v1 import admin_pb2 as pb
from tests.e2e.vllm.conftest import PATIENT
from tests.support import admin
from tests.support.cli import Cli
from tests.support.models import tokens
from tests.support.nodes import Nodes, eventually
from tests.support.vllm.engine import Engine, connector
from tests.support.vllm.server import Server
from tests.support.vllm.stand_in import full

KiB = 1 << 10
_numbers = itertools.count(1000)


class Served:
    """A `vllm serve` whose requests are identified by the id in the response. A page is 32 KiB."""

    def __init__(self, server):
        self._server = server

    def ask(self, prompt):
        return self._server.complete(prompt, max_tokens=1)["id"]

    def forget(self):
        eventually(lambda: json.loads(self._server.fetch("/reset_prefix_cache", b""))["success"])


class Split:
    """The same model on two ranks, in another dtype."""

    def __init__(self, engine):
        self._engine = engine

    def ask(self, prompt):
        number = next(_numbers)
        self._engine.call(lambda llm: setattr(llm, "request_counter", iter([number])))
        self._engine.ask(prompt, max_tokens=1)
        return str(number)

    def forget(self):
        eventually(lambda: self._engine.call(lambda llm: llm.reset_prefix_cache()))


class Pool:
    def __init__(self, nodes, stack):
        self.nodes, self.cli, self._stack = nodes, Cli(nodes.dir), stack

    def serve(self, engines, memory="1MiB", backend=""):
        self.nodes.serve(memory, backend=backend, tier_timeout=60)
        self.api = self._stack.enter_context(admin.client(self.nodes))
        self.nodes.settled()
        for engine in engines:  # its ranks find a new node at their next save
            before = self.nodes.count("pages_stored")
            eventually(
                lambda engine=engine, before=before: (
                    engine.ask(tokens(129, next(_numbers)))
                    and self.nodes.count("pages_stored") > before
                ),
                60,
            )
            engine.forget()

    def store(self, engine, prompt):
        """Store the prompt in the pool, and clear it from the engine's own cache."""
        request = pb.Prompt(request_id=engine.ask(prompt))
        eventually(lambda: self.api.locate(request).locations[0].hit_tokens == len(prompt) - 1, 60)
        engine.forget()
        self.nodes.settled()

    def empty_the_memory(self):
        eventually(lambda: self.api.evict(tenant="default") and not self.nodes.status()["pages"])

    def explain(self, request_id):
        """Return the request's misses, and check that the command and grpcurl agree on them."""
        self.wait_for_report(request_id)
        (told,) = self.cli.json("explain", "--request", request_id)["explanations"]
        address, method = self.nodes.status()["admin_address"], f"{admin.SERVICE}/Explain"
        request = {"prompt": {"request_id": request_id}}
        result = admin.grpcurl("-plaintext", address, method, request=request)
        assert not result.returncode, result
        (bare,) = json.loads(result.stdout)["explanations"]
        misses = told["misses"]
        assert [(m["reason"], int(m["num_tokens"])) for m in bare["misses"]] == reasons(misses)
        assert all(miss["detail"] and miss["remedy"] for miss in misses)
        supplied = told["local_tokens"] + told["hit_tokens"]
        assert supplied + sum(miss["num_tokens"] for miss in misses) == told["num_tokens"] - 1
        return misses

    def wait_for_report(self, request_id):
        def reported():
            return [
                r for r in self.api.list_requests() if r.request_id.startswith(f"{request_id}-")
            ]

        return eventually(reported, 60)[0]


class SlowLink(socketserver.ThreadingTCPServer):
    """A proxy to a server that forwards the server's replies at `bytes_per_s`."""

    daemon_threads, bytes_per_s = True, float("inf")

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), None)
        self._target = ("127.0.0.1", urlsplit(url).port)
        self.url = f"redis://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with socket.create_connection(self._target) as server:
            threading.Thread(target=self._relay, args=(client, server, False), daemon=True).start()
            self._relay(server, client, True)

    def _relay(self, source, target, is_slow):
        with suppress(OSError):
            while data := source.recv(16 * KiB):
                time.sleep(is_slow * len(data) / self.bytes_per_s)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def close(self):
        self.shutdown()
        self.server_close()


def reasons(misses):
    return [(miss["reason"], miss["num_tokens"]) for miss in misses]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("explain")


@pytest.fixture(scope="module")
def engines(model, folder):
    transfer = connector(folder / "pool", **PATIENT, autostart=False)
    options = {"tensor_parallel_size": 2, "in_process": False, "dtype": "float32"}
    with (
        Server(model("gemma3"), transfer, folder / "log", VLLM_SERVER_DEV_MODE="1") as server,
        closing(Engine(model("gemma3"), transfer, log=folder / "split.log", **options)) as split,
    ):
        server.wait_until_up()
        yield Served(server), Split(split)


@pytest.fixture
def served(engines):
    return engines[0]


@pytest.fixture
def split(engines):
    return engines[1]


@pytest.fixture
def pool(folder):
    with Nodes(folder / "pool") as nodes, ExitStack() as stack:
        yield Pool(nodes, stack)


@pytest.fixture
def backend(tmp_path):
    with find_driver("redis").servers(tmp_path, "127.0.0.1", 64 << 20) as servers:
        yield servers


def shards(store):
    """Return the Redis keys of shards, which are larger than a layout directory's values."""
    return [name for name in store.scan_iter(_type="string") if store.strlen(name) > 32 * KiB]


def test_explain_reports_not_stored_no_checkpoint_and_evicted(pool, served):
    pool.serve([served])
    prompt = tokens(897, 1)
    assert reasons(pool.explain(served.ask(tokens(513, 2)))) == [("not_stored", 512)]
    pool.store(served, prompt)
    assert reasons(pool.explain(served.ask(prompt[:513]))) == [("no_checkpoint", 512)]

    before = int(time.time())
    for seed in range(3, 7):
        pool.store(served, tokens(1025, seed))
    request_id = served.ask(prompt + tokens(256, 7))
    evicted, _ = misses = pool.explain(request_id)
    assert reasons(misses) == [("evicted", 896), ("not_stored", 256)]
    assert before <= datetime.fromisoformat(evicted["loss_time"]).timestamp() <= time.time()

    summary = pool.cli.json("explain", "--since", "10m")["misses"]
    assert reasons(summary)[1:] == [("evicted", 896), ("no_checkpoint", 512)]
    assert summary[1]["example_request_id"].startswith(request_id)
    counts = pool.nodes.status()["counts"]
    assert all(counts[f"tokens_missed.{reason}"] == n for reason, n in reasons(summary))
    assert "evicted" in pool.cli.text("explain", "--request", request_id)


def test_explain_reports_a_shed_save(pool, served):
    """The prompt is larger than the pool."""
    pool.serve([served])
    served.ask(prompt := tokens(3969, 10))
    eventually(lambda: pool.nodes.count("saves_dropped.pool_full"))
    served.forget()
    *_, last = pool.explain(served.ask(prompt))
    assert last["reason"] == "save_shed"


def test_explain_reports_a_save_over_quota(pool, served):
    pool.serve([served])
    pool.api.set_quota("default", max_bytes=100 * KiB)
    try:
        served.ask(prompt := tokens(897, 11))
        eventually(lambda: pool.nodes.count("saves_dropped.over_quota"))
        served.forget()
        *_, last = pool.explain(served.ask(prompt))
        assert (last["reason"], last["num_tokens"]) == ("over_quota", 896 - 256)
    finally:
        pool.api.set_quota("default")


def test_explain_names_the_field_in_which_another_namespace_differs(pool, served, split):
    pool.serve([served, split], "8MiB")
    pool.store(split, prompt := tokens(513, 12))
    near, _ = misses = pool.explain(served.ask(prompt + tokens(128, 13)))
    assert reasons(misses) == [("other_namespace", 512), ("not_stored", 128)]
    (difference,) = near["near_miss"]["differences"]
    assert difference["field"] == "dtype" and "--dtype" in near["remedy"]
    assert "bfloat16" in difference["ours"] and "float32" in difference["theirs"]


def test_explain_reports_a_missing_shard(pool, split, backend):
    pool.serve([split], "8MiB", backend.url)
    pool.store(split, prompt := tokens(513, 14))
    pool.empty_the_memory()
    store = redis.Redis.from_url(backend.url)
    store.delete(*(name for name in shards(store) if name.endswith(b"-1")))
    assert reasons(pool.explain(split.ask(prompt))) == [("shard_missing", 512)]


def test_explain_reports_a_failed_checksum_and_a_backend_that_is_down(pool, served, backend):
    pool.serve([served], "8MiB", backend.url)
    damaged, sound = tokens(513, 15), tokens(513, 16)
    pool.store(served, damaged)
    store = redis.Redis.from_url(backend.url)
    for name in shards(store):
        store.setbit(name, 8 * 5000, not store.getbit(name, 8 * 5000))
    pool.store(served, sound)
    pool.empty_the_memory()
    assert reasons(pool.explain(served.ask(damaged))) == [("corrupt", 512)]

    backend.kill()
    eventually(lambda: pool.nodes.status()["backend"]["state"] == "down")
    assert reasons(pool.explain(served.ask(sound))) == [("backend_down", 512)]


def test_explain_reports_a_load_declined_as_too_slow(pool, served, backend):
    with closing(SlowLink(backend.url)) as link:
        pool.serve([served], "8MiB", link.url)
        pool.store(served, prompt := tokens(513, 17))
        link.bytes_per_s = 400 * KiB

        def is_declined():
            """Slow the link further, and return the request's id if its load is declined.

            This takes several tries: a first load measures the link, and a busy host also prefills
            slowly.
            """
            link.bytes_per_s = max(link.bytes_per_s / 2, 20 * KiB)
            served.forget()
            pool.empty_the_memory()
            told = pool.wait_for_report(request_id := served.ask(prompt))
            return told.misses and request_id

        assert reasons(pool.explain(eventually(is_declined, 120))) == [("too_slow", 512)]


def test_another_hash_seed_is_suspected_for_a_request_and_proven_for_tokens(
    stand_in, node, monkeypatch
):
    """vLLM's hash seed is per process, so the first engine finishes before the second starts."""
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    stand_in([full()]).ask(tokens(513))
    eventually(lambda: node.status()["pages"] == 4)
    monkeypatch.setenv("PYTHONHASHSEED", "2")
    assert stand_in([full()]).ask(tokens(129), request_id="second").cached == 0

    with admin.client(node) as api:
        (told,) = api.explain(pb.Prompt(request_id="second")).explanations
        (miss,) = told.misses
        assert (miss.reason, miss.unproven) == ("not_stored", True)
        assert "may have" in miss.detail and "PYTHONHASHSEED" in miss.remedy
        eventually(lambda: node.status()["pages"] == 5)
        prompt = pb.Prompt(namespace=told.namespace, token_ids=tokens(513) + tokens(128, 1))
        near, new = api.explain(prompt).explanations[0].misses
    assert (near.reason, near.num_tokens, near.unproven) == ("other_namespace", 384, False)
    assert [each.field for each in near.near_miss.differences] == ["hash_probe"]
    assert (new.reason, new.num_tokens, new.unproven) == ("not_stored", 128, False)
