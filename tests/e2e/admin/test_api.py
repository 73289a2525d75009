"""Test the gRPC service on the owner's socket, through the Python client and grpcurl."""

import json
import os
import signal
import socket
import stat
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from ascend_store.client import Client, Prompt, pb
from tests.support import admin, ranks
from tests.support.admin import SERVICE, admin_status, grpcurl, refused
from tests.support.nodes import COMMAND, Nodes, eventually


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Provide a node with an engine. Each test must remove the rules that it creates."""
    folder = tmp_path_factory.mktemp("api")
    with Nodes(folder / "pool", admin.logging_to(folder / "log")) as nodes:
        nodes.serve()
        engine = ranks.Engine([ranks.ModelLayer()], [nodes], name="llama", engine_name="decode-0")
        with engine, admin.client(nodes) as client:
            engine.ask(300)
            eventually(lambda: list(client.list_namespaces()))
            yield SimpleNamespace(
                nodes=nodes,
                engine=engine,
                client=client,
                namespace=engine.namespace_info.id,
                log=(folder / "log").read_text,
            )


def health(address, service=""):
    check = "grpc.health.v1.Health/Check"
    result = grpcurl("-plaintext", address, check, request={"service": service})
    return result.stderr or json.loads(result.stdout)["status"]


def failure_to_serve(folder, **settings):
    env = os.environ | {f"ASCEND_STORE_{name.upper()}": str(v) for name, v in settings.items()}
    command = [*COMMAND, "serve", "--dir", folder, "--memory", "64MiB"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode and "Traceback" not in result.stderr
    return " ".join(result.stderr.split())


def test_bare_grpcurl_finds_and_calls_everything(pool):
    address = pool.client.address
    assert SERVICE in grpcurl("-plaintext", address, "list").stdout.split()
    assert "rpc Pin (" in grpcurl("-plaintext", address, "describe", f"{SERVICE}.Pin").stdout
    assert "not found" in grpcurl("-plaintext", address, "describe", "no.Such").stderr
    status = json.loads(grpcurl("-plaintext", address, f"{SERVICE}/GetStatus").stdout)
    assert status["nodes"][0]["pid"] == pool.nodes.process.pid
    assert status["nodes"][0]["admin_address"] == address
    for method in pb.DESCRIPTOR.services_by_name["AdminService"].methods:
        if method.name not in ("WatchEvents", "Drain"):
            said = grpcurl("-plaintext", address, f"{SERVICE}/{method.name}").stderr
            assert not said or "Code: InvalidArgument" in said, method.name


def test_only_the_owner_can_use_the_socket_and_engines_cannot_reach_it(pool):
    path = Path(pool.client.address.removeprefix("unix://"))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert not path.resolve().is_relative_to(pool.nodes.dir)
    assert not pool.nodes.status().get("admin_tcp_address")


def test_a_draining_node_is_not_serving(pool):
    address = pool.client.address
    assert "NotFound" in health(address, "another")
    watch = ["grpcurl", "-plaintext", address, "grpc.health.v1.Health/Watch"]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watcher:
        states = (line.split('"')[3] for line in watcher.stdout if "status" in line)
        try:
            assert next(states) == "SERVING"
            assert pool.client.drain().drained
            assert next(states) == "NOT_SERVING"
            assert health(address, SERVICE) == "NOT_SERVING"
        finally:
            watcher.kill()
            pool.client.drain(resume=True)
    eventually(lambda: health(address) == "SERVING")


def test_lists_are_paginated_and_accept_only_their_own_page_tokens(pool):
    client, tenants = pool.client, [f"tenant {i}" for i in range(5)]
    for tenant in tenants:
        client.set_quota(tenant, 1 << 20)
    pages = [p.rules for p in client.pages(pb.ListRulesRequest(page_size=2))]
    assert {len(page) for page in pages[:-1]} == {2}
    assert [r.quota.tenant for page in pages for r in page if r.HasField("quota")] == tenants

    token = client.call(pb.ListRulesRequest(page_size=2)).next_page_token
    for request in (
        pb.ListRulesRequest(page_token=token[:-4]),
        pb.ListRulesRequest(page_token="é"),
        pb.ListRulesRequest(page_size=-1),
        pb.ListPagesRequest(page_token=token),
        pb.GetStatusRequest(page_token=token),
    ):
        assert "page_" in refused("INVALID_ARGUMENT", client.call, request)

    for tenant in tenants:
        (lifted,) = client.set_quota(tenant).rules
        assert lifted.expire_time.seconds - lifted.update_time.seconds > 29 * 86400
    assert not any(rule.HasField("quota") for rule in client.list_rules())

    pool.engine.ask(300)
    pool.nodes.settled()
    keys = [page.key for page in client.list_pages(namespace=pool.namespace[:6])]
    one_by_one = client.pages(pb.ListPagesRequest(page_size=1, namespace=pool.namespace))
    assert len(keys) > 1 and [page.key for each in one_by_one for page in each.pages] == keys


def test_a_mistyped_name_is_refused_with_suggestions(pool):
    client, typo = pool.client, "z" + pool.namespace[1:]
    before = list(client.list_rules())
    assert "'decode-0'" in refused("NOT_FOUND", client.set_mode, pb.MODE_OFF, "decode0")
    assert "'llama'" in refused("NOT_FOUND", client.invalidate, model="lama")
    assert "'default'" in refused("NOT_FOUND", client.set_quota, "defualt")
    assert "'default'" in refused("NOT_FOUND", client.evict, tenant="defualt")
    assert pool.namespace in refused("NOT_FOUND", client.invalidate, typo)
    assert pool.namespace in refused("NOT_FOUND", client.set_max_age, 60, typo)
    assert pool.namespace in refused("NOT_FOUND", client.evict, namespace=typo)
    assert client.status().answered_by in refused("NOT_FOUND", client.status, "elsewhere")
    assert list(client.list_rules()) == before


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (pb.SetQuotaRequest(quota={"max_bytes": 1}), "tenant"),
        (pb.SetQuotaRequest(quota={"tenant": "a\nb", "max_bytes": 1}), "printable"),
        (pb.SetQuotaRequest(quota={"tenant": "a", "max_bytes": -1}), "negative"),
        (pb.SetQuotaRequest(quota={"tenant": "a", "max_bytes": 1, "reserved_bytes": 2}), "more"),
        (pb.SetMaxAgeRequest(max_age={"age": {"seconds": -1}}), "from 0 to 3650 days"),
        (pb.SetMaxAgeRequest(max_age={"age": {"seconds": 1 << 62}}), "out of range"),
        (pb.SetModeRequest(switch={"mode": 9}), "MODE_SAVE_ONLY"),
        (pb.InvalidateRequest(namespace="a", model="b"), "one of"),
        (pb.EvictRequest(namespace="a", tenant="b"), "one of"),
        (pb.DrainRequest(timeout={"seconds": 1 << 30}), "3600s"),
        (pb.GetStatusRequest(node="n" * 5000), "limit of 4096"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_bad_request_is_refused_with_its_cause(pool, asked, cause):
    assert cause in refused("INVALID_ARGUMENT", pool.client.call, asked)


def test_an_oversized_or_malformed_request_is_refused(pool):
    huge = Prompt(block_hashes=[bytes(1 << 20)] * 17)
    assert str(16 << 20) in refused("RESOURCE_EXHAUSTED", pool.client.locate, huge)
    with grpc.insecure_channel(pool.client.address) as channel:
        for requests in ([b"\xff"], []):
            with pytest.raises(grpc.RpcError) as caught:
                channel.stream_unary(f"/{SERVICE}/Locate")(iter(requests))
            assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_changes_become_rules_that_the_node_follows(pool):
    client = pool.client

    def mode():
        return client.status().nodes[0].engines[0].mode

    assert client.set_mode(pb.MODE_OFF, "decode-0").nodes == [client.status().answered_by]
    assert mode() == "off"
    client.set_mode(pb.MODE_SAVE_ONLY, "llama")
    assert mode() == "save_only"
    for name in ("decode-0", "llama"):
        client.set_mode(pb.MODE_UNSPECIFIED, name)
    assert mode() == "on"

    client.set_mode(pb.MODE_OFF, "decode-0")
    assert "only for decode-0" in refused("NOT_FOUND", client.set_mode, pb.MODE_UNSPECIFIED)
    client.set_mode(pb.MODE_ON)
    client.set_mode(pb.MODE_UNSPECIFIED)
    assert mode() == "on"
    assert not any(rule.HasField("switch") for rule in client.list_rules())

    (rule,) = client.set_max_age(3600, pool.namespace[:6]).rules
    assert rule.max_age.namespace == pool.namespace and rule in client.list_rules()
    assert rule.author == f"the owner, uid {os.getuid()}"
    client.set_max_age(0, pool.namespace)
    assert rule not in client.list_rules()

    (first,) = client.invalidate(model="llama").rules
    (second,) = client.invalidate(pool.namespace).rules
    assert second.invalidation.epoch > first.invalidation.epoch
    assert pool.engine.ask(300) == 0


def test_the_log_has_each_change_and_nothing_of_a_prompt(pool):
    tokens = [987654321] * 300
    refused(
        "NOT_FOUND", pool.client.pin, Prompt(token_ids=tokens, cache_salt="pepper", model="x"), 1
    )
    pin = pool.client.pin(Prompt(token_ids=tokens), 60)
    (listed,) = (rule.pin for rule in pool.client.list_rules() if rule.HasField("pin"))
    assert listed.id == pin.id and not listed.chains
    pool.client.unpin(pin.id)
    refused("NOT_FOUND", pool.client.set_mode, pb.MODE_OFF, "x\nforged\u2028forged\x1b[2K")
    eventually(lambda: "forged" in pool.log())

    lines = pool.log().splitlines()
    owner = f'by "the owner, uid {os.getuid()}"'
    assert any(
        line.endswith(f'Pin {{"prompt": {{"num_tokens": 300}}, "ttl": "60s"}} {owner}: OK')
        for line in lines
    )
    (forged,) = (line for line in lines if "forged" in line)
    assert forged.isprintable() and forged.endswith(f"{owner}: NOT_FOUND")
    assert "987654321" not in pool.log() and "pepper" not in pool.log()


def test_a_reader_of_events_resumes_or_learns_of_a_gap(pool):
    with closing(pool.client.watch_events()) as stream:
        first = next(stream)
        pool.engine.ask(300, text=7)
        events = next(stream).events
    assert not first.gap and events[0].sequence == first.sequence + 1
    with closing(pool.client.watch_events("", first.sequence, first.stream_id)) as stream:
        assert next(stream).events[0] == events[0]
    with closing(pool.client.watch_events("", first.sequence, "of another node")) as stream:
        assert next(stream).gap


def test_streams_are_bounded_and_a_closed_one_makes_room(pool):
    def opens(stack):
        stream = stack.enter_context(closing(pool.client.watch_events()))
        try:
            return next(stream)
        except admin.AdminError as error:
            assert error.code == "RESOURCE_EXHAUSTED"

    with ExitStack() as streams:
        for _ in range(64):
            eventually(lambda: opens(streams))
        assert "64" in refused("RESOURCE_EXHAUSTED", next, pool.client.watch_events())
    with ExitStack() as streams:
        eventually(lambda: opens(streams))


def test_a_stalled_node_is_unreached_within_the_callers_deadline(pool):
    def state():
        return Path(f"/proc/{pool.nodes.process.pid}/stat").read_text().rpartition(") ")[2][0]

    def unreached():
        try:
            return hasty.status().unreached
        except admin.AdminError as error:  # On a busy host, even this reply is late.
            assert error.code == "DEADLINE_EXCEEDED"

    with Client(pool.client.address, timeout_s=1) as hasty, pool.nodes.stalled():
        eventually(lambda: state() == "T")
        assert "did not answer" in eventually(unreached)[0].error
    assert pool.client.status().nodes


def test_the_admin_process_is_restarted_and_dies_with_its_node(nodes, tmp_path):
    def is_gone(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
        except OSError:
            return True

    assert "no node" in refused("UNAVAILABLE", Client, dir=nodes.dir)
    nodes.serve(admin_dir=tmp_path / ("a long name, 100% odd? #" * 6))
    with Client(dir=nodes.dir) as client:
        client.set_quota("kept", 1 << 20)
        assert health(client.address) == "SERVING"
    first = admin_status(nodes)["admin_pid"]
    os.kill(first, signal.SIGKILL)
    second = eventually(lambda: (pid := admin_status(nodes)["admin_pid"]) != first and pid)
    with Client(dir=nodes.dir) as client:
        assert [rule.name for rule in client.list_rules()] == ["quota/kept"]

    said = failure_to_serve(tmp_path / "second", admin_dir=nodes.env["ASCEND_STORE_ADMIN_DIR"])
    assert "another node is using" in said
    nodes.kill()
    eventually(lambda: is_gone(second))


def test_a_node_shares_its_port_with_nobody(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        said = failure_to_serve(tmp_path, admin=holder.getsockname()[1])
    assert "Address already in use" in said
