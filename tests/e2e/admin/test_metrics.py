"""Test a real node's HTTP port and its log."""

import json
import socket
import subprocess
import urllib.error
import urllib.request

import pytest

from ascend_store.core.specs import Kind
from ascend_store_redis import RedisDriver
from tests.support.admin import client, logging_to
from tests.support.metrics import get, scrape
from tests.support.nodes import COMMAND, Nodes, eventually
from tests.support.ranks import Engine, ModelLayer

TENANT = 'team "a"\\{x}'


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisDriver.servers(tmp_path_factory.mktemp("redis"), "127.0.0.1", 64 << 20) as running:
        yield running


@pytest.fixture(scope="module")
def served(redis):
    folder = redis.folder
    subprocess.run(["redis-cli", "-u", redis.url, "config", "set", "requirepass", "hunter2"])
    with Nodes(folder / "pool", logging_to(folder / "log")) as node:
        backend = redis.url.replace("//", "//:hunter2@")
        disk = {"disk": folder / "disk", "disk_size": "64MiB"}
        node.serve(metrics=0, log_format="json", backend=backend, **disk)
        node.settled()
        yield node


def test_the_metrics_match_what_happened_and_pass_the_linter(served, redis):
    before = scrape(served)
    model = [ModelLayer(), ModelLayer(kind=Kind.WINDOW), ModelLayer(kind=Kind.STATE)]
    with Engine(model, [served], tenant=TENANT) as engine, client(served) as admin:
        assert (engine.ask(257), engine.ask(257)) == (0, 256)
        served.settled()
        redis.kill()
        eventually(lambda: served.status()["backend"]["state"] == "down")
        eventually(lambda: admin.evict(tenant=TENANT) and not served.status()["pages"])
        assert engine.ask(257) == 256
        eventually(lambda: served.count("tokens_hit") == 512)
        now, text = scrape(served), get(served, "/metrics")[1]
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, text=True)
    assert checked.returncode == 0 and "hunter2" not in text
    assert now["tokens_hit_total", "memory"] == now["tokens_hit_total", "disk"] == 256
    assert (now["tokens_missed_total", "not_stored"], now["tokens_asked_total",]) == (256, 768)
    assert (now["breaker_open", "backend"], now["breaker_open", "disk"]) == (1, 0)
    assert now["pages_removed_total", "evicted"] == now["pages_fetched_total", "disk"] == 3
    assert now["fetched_bytes_total", "disk"] == now["written_bytes_total", "disk"] > 0
    assert now["read_bytes_total",] == 2 * now["stored_bytes_total",] > 0
    assert now["call_seconds_count", "lookup", "memory"] >= 3
    assert now["call_seconds_count", "get", "disk"] and now["call_seconds_count", "load", "memory"]
    kinds = [now["group_used_bytes", kind] for kind in ("full", "window", "state")]
    assert all(kinds) and sum(kinds) == pytest.approx(now["used_bytes", "memory"], abs=2)
    assert now["tenant_used_bytes", TENANT] == now["used_bytes", "memory"]
    counters = [{key for key in each if key[0].endswith("_total")} for each in (before, now)]
    assert counters[0] == counters[1]


def test_a_drain_fails_readiness_and_a_stalled_node_fails_liveness(served):
    assert [get(served, path)[0] for path in ("/healthz", "/readyz", "/")] == [200, 200, 404]
    with client(served) as admin:
        admin.drain(timeout_s=0.1)
        assert [get(served, path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
        admin.drain(resume=True)
    assert get(served, "/readyz")[0] == 200
    url = f"http://{served.status()['metrics_address']}/healthz"
    with served.stalled(), pytest.raises(urllib.error.HTTPError, match="503"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)


def test_every_process_logs_json(served):
    with client(served) as admin:
        admin.set_quota("logged\u00e9", max_bytes=1 << 20)
    text = (served.dir.parent / "log").read_text()
    entries = [json.loads(line) for line in text.splitlines()]
    assert all({"time", "level", "message"} <= entry.keys() for entry in entries)
    assert any(" serves " in entry["message"] for entry in entries)
    assert any("SetQuota" in entry["message"] for entry in entries)
    assert "hunter2" not in text


def test_a_port_that_is_taken_stops_the_start(nodes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        command = [*COMMAND, "serve", "--dir", nodes.dir, "--metrics", address]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode and f"cannot listen on {address}" in ended.stderr
