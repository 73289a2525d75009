"""Test the Redis backend on real servers: Redis, Valkey, a cluster of three, passwords and TLS."""

import os
import socket
import subprocess
import tracemalloc
from contextlib import closing
from urllib.parse import quote

import pytest

from ascend_store.backend import Item, Result, Servers, free_port
from ascend_store.backend import conformance as suite
from ascend_store.backend.conformance import (
    FULL,
    MISSING,
    OK,
    Client,
    MiB,
    expect,
    new_values,
)
from ascend_store.backend.driver import open_driver
from ascend_store.core.errors import StoreError
from ascend_store_redis import RedisDriver
from tests.support import clients
from tests.support.backends.redis_servers import (
    HOST,
    MANUALS_ACL,
    Cluster,
    admin,
    connect,
    server,
    start,
    wait_until,
    where,
)
from tests.support.fakes.memory_tier import chain

__all__ = ["connect", "start"]  # fixtures

PASSWORD = "hunter2 /?#@:%é"


def evicting(memory_bytes):
    return "--maxmemory", memory_bytes, "--maxmemory-policy", "allkeys-lru"


class Suite(suite.Conformance):
    driver = RedisDriver
    memory_bytes = 160 * MiB
    timeout_s = 1.0


class TestValkey(Suite):
    """Run the conformance suite on the servers that the driver itself starts."""

    def test_the_server_under_test_is_valkey(self, servers):
        assert "valkey_version" in admin(servers.members[0]).info()


class TestRedis(Suite):
    @classmethod
    def make_servers(cls, folder):
        member = server(*evicting(cls.memory_bytes))
        return Servers(folder, f"redis://{where(member)}", [member])

    def test_the_server_under_test_is_redis(self, servers):
        """This needs checking, since Valkey also installs a `redis-server`."""
        assert "valkey_version" not in admin(servers.members[0]).info()

    def test_exists_counts_as_a_use(self, servers, client):
        used, unused = values = new_values(100, 100)
        expect(client.put(values), OK)
        node = admin(servers.members[0])
        for key, _ in values:
            node.restore(key, 0, node.dump(key), replace=True, idletime=1000)
        expect(client.exists([used]), OK)
        assert node.object("idletime", used[0]) < 500 < node.object("idletime", unused[0])

    def test_a_value_of_another_redis_type_is_reported_as_wrong_and_can_be_removed(
        self, servers, client
    ):
        before, foreign, after = values = new_values(100, 100, 100)
        admin(servers.members[0]).rpush(foreign[0], "x")
        expect(client.put([before, after]), OK)
        assert client.get(values) == [OK, Result.WRONG_SIZE, OK]
        expect(client.remove([foreign]) + client.put([foreign]) + client.get(values), OK)

    def test_a_value_is_never_buffered_outside_its_own_memory_range(self, client):
        ((key, data),) = new_values(8 * MiB)
        source, target = (Item(key, client.address + at, len(data)) for at in (0, len(data)))
        source.view()[:] = data
        tracemalloc.start()
        results = client.backend.put([source]) + client.backend.get_into([target])
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (results, target.view() == data) == ([OK, OK], True)
        assert peak_bytes < MiB

    def test_a_large_value_is_read_in_ranges_and_its_size_is_still_checked(self, servers, client):
        ((key, data), absent), node = new_values(9 * MiB, 9 * MiB), admin(servers.members[0])
        expect(client.put([(key, data)]), OK)
        node.config_resetstat()
        expect(client.get([(key, data)]), OK)
        commands = node.info("commandstats")
        assert "cmdstat_get" not in commands and commands["cmdstat_getrange"]["calls"] >= 3
        for wrong in (data[:-1], data + b"!", data + data):
            expect(client.get([(key, wrong)]), Result.WRONG_SIZE)
        expect(client.get([absent]), MISSING)

    def test_a_login_without_getrange_reads_large_values_whole(self, start, connect):
        rules = "old on >pw ~as1-* +get +set +touch +unlink"
        member = start("--user", *rules.split())
        client = connect(f"redis://old:pw@{where(member)}")
        values = [(f"as1-{key}", data) for key, data in new_values(5 * MiB)]
        expect(client.put(values) + client.get(values) + client.get(values), OK)
        assert admin(member).info("commandstats")["cmdstat_getrange"]["rejected_calls"] == 1

    def test_the_timeout_is_for_each_4_mib_of_a_value(self, client, monkeypatch):
        """The timeout scales like a node's deadline, though Python times `sendall` as a whole."""
        sizes, sendall = [], socket.socket.sendall

        def record(sock, data):
            sizes.append(len(data))
            sendall(sock, data)

        monkeypatch.setattr(socket.socket, "sendall", record)
        values = new_values(9 * MiB)
        expect(client.put(values) + client.get(values), OK)
        assert max(sizes) == 4 * MiB

    def test_a_connection_that_the_server_closed_while_idle_is_no_outage(self, servers, client):
        admin(servers.members[0]).client_kill_filter(_type="normal", skipme=True)
        expect(client.put(new_values(100)), OK)

    def test_a_late_reply_is_not_mistaken_for_the_reply_to_the_next_call(self, servers, memory):
        with closing(open_driver(servers.url).connect(0.2)) as backend:
            client, node = Client.register(backend, memory), admin(servers.members[0])
            node.client_pause(60_000, all=False)
            with pytest.raises(StoreError, match="timed out"):
                client.put(new_values(100))
            node.client_unpause()
            expect(client.get(new_values(100)), MISSING)


class TestCluster(Suite):
    largest_bytes = 12 * MiB

    @classmethod
    def make_servers(cls, folder):
        return Cluster(folder, *evicting(cls.memory_bytes // 3))

    def test_the_plain_url_of_any_cluster_node_reaches_the_whole_cluster(self, servers, connect):
        client, values = connect(f"redis://{where(servers.members[1])}"), new_values(*[100] * 100)
        expect(client.put(values), OK)
        nodes = [admin(member) for member in servers.members]
        assert all(node.dbsize() for node in nodes)
        for node in nodes:
            node.config_resetstat()
        expect(client.get(values), OK)
        assert not any("errorstat_MOVED" in node.info("errorstats") for node in nodes)

    def test_the_manuals_acl_is_enough(self, servers, connect):
        rules = f"on >pw {MANUALS_ACL} +cluster|slots +asking"
        for member in servers.members:
            admin(member).execute_command("ACL", "SETUSER", "pool", *rules.split())
        client = connect(servers.url.replace("://", "://pool:pw@"))
        expect(client.remove(round_trip(client)), OK)

    def test_a_dead_host_in_the_url_is_skipped(self, servers, connect):
        url = f"redis+cluster://{HOST}:{free_port(HOST)},{where(servers.members[0])}"
        for _ in range(20):  # they are tried in a random order
            expect(connect(url).put(new_values(100)), OK)

    def test_a_key_is_served_during_and_after_the_move_of_its_slot(self, servers, client):
        source, target, _ = nodes = [admin(member) for member in servers.members]
        source_id, target_id = (node.execute_command("CLUSTER", "MYID") for node in nodes[:2])
        slots = {value: source.cluster("keyslot", value[0]) for value in new_values(*[100] * 100)}
        value = min(slots, key=slots.get)
        slot, values = slots[value], list(slots)
        expect(client.put(values), OK)

        target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        keys = source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1000)
        source.migrate(*servers.members[1].address, keys, 0, 60_000)
        expect(client.exists(values) + client.get(values), OK)
        expect(client.remove([value]) + client.put([value]), OK)
        assert source.info("errorstats")["errorstat_ASK"]["count"] >= 4

        for node in (target, source, nodes[2]):
            node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        expect(client.get(values), OK)

    def test_one_dead_node_is_an_outage_that_names_it(self, servers, client):
        dead = servers.members[2]
        dead.process.kill()
        dead.process.wait()
        try:
            with pytest.raises(StoreError, match=where(dead)):
                client.get(new_values(*[100] * 100))
        finally:
            servers.kill()
            servers.start()


def round_trip(client):
    values = new_values(1, 64 << 10, 3 * MiB)
    expect(client.put(values) + client.exists(values) + client.get(values), OK)
    return values


@pytest.mark.parametrize(("allowed", "num_touches"), [("+exists", 0), ("-exists", 1)])
def test_a_peek_does_not_count_as_a_use_unless_the_acl_leaves_no_choice(
    start, connect, allowed, num_touches
):
    member, rules = start(), f"on >pw ~as1-* +get +set +touch +unlink {allowed}"
    admin(member).execute_command("ACL", "SETUSER", "pool", *rules.split())
    client, values = connect(f"redis://pool:pw@{where(member)}"), new_values(100)
    expect(client.put(values), OK)
    expect(client.backend.peek([values[0][0]]), OK)
    touches = admin(member).info("commandstats").get("cmdstat_touch", {"calls": 0})
    assert touches["calls"] == num_touches


@pytest.mark.parametrize("acl", [MANUALS_ACL, "~as1-* +get +set +touch +unlink"])
def test_a_login_with_few_commands_is_enough_for_a_node(start, nodes, acl):
    member, rules = start(), f"on >pw {acl}"
    admin(member).execute_command("ACL", "SETUSER", "pool", *rules.split())
    nodes.serve("2MiB", backend=f"redis://pool:pw@{where(member)}")
    wait_until(lambda: nodes.status()["backend"]["state"] != "connecting")
    assert nodes.status()["backend"]["error"] == ""
    with clients.Client(nodes) as client:
        client.save(chain("a", 2))
        client.save(chain("flood", 40))
        nodes.settled()
        assert client.load(chain("a", 2)) is None
    assert not nodes.count("outages.backend")


@pytest.mark.parametrize("word", ["NOREPLICAS", "READONLY"])
def test_a_server_that_refuses_writes_still_serves(start, connect, word):
    member, primary = start(), start("--requirepass", "so that it never syncs")
    client, node = connect(f"redis://{where(member)}"), admin(member)
    values = round_trip(client)
    if word == "READONLY":
        node.replicaof(*primary.address)
    else:
        node.config_set("min-replicas-to-write", 1)
    before = node.info()["total_connections_received"]
    expect(client.put(new_values(1, 1)), FULL)
    assert client.backend.refusal.startswith(word)
    expect(client.exists(values) + client.get(values), OK)
    assert node.info()["total_connections_received"] > before or word != "READONLY"
    expect(client.remove(values), Result.FAILED)


def test_databases_are_isolated_and_a_unix_socket_reaches_them(start, connect):
    member = start("--unixsocket", start.folder / "redis.sock")
    values = round_trip(connect(f"valkey://{where(member)}/3"))
    expect(connect(f"redis://{where(member)}").get(values), MISSING)
    expect(connect(f"redis+unix://{start.folder}/redis.sock?db=3").get(values), OK)
    with pytest.raises(StoreError, match="out of range"):
        connect(f"redis://{where(member)}/99")


def test_a_server_that_is_loading_is_an_outage(start, connect):
    node = admin(start())
    node.mset({str(i): os.urandom(2000) for i in range(1000)})
    node.save()
    slowly = ("--key-load-delay", 50_000, "--loading-process-events-interval-bytes", 1024)
    with pytest.raises(StoreError, match="loading the dataset"):
        connect(f"redis://{where(start(*slowly))}").get(new_values(1))


def test_a_cluster_that_is_down_is_an_outage(start, connect):
    member = start("--cluster-enabled", "yes", "--cluster-port", free_port(HOST))
    with pytest.raises(StoreError, match="CLUSTERDOWN"):
        connect(f"redis+cluster://{where(member)}").exists(new_values(1))


def test_a_cluster_url_for_a_standalone_server_gives_a_clear_error(start, connect):
    with pytest.raises(StoreError, match="cluster support disabled"):
        connect(f"redis+cluster://{where(start())}")


def test_passwords_are_checked_and_never_shown(start, connect):
    member = start("--requirepass", PASSWORD)
    node = admin(member, password=PASSWORD)
    commands = ("+get", "+set", "+touch", "+unlink")
    node.execute_command("ACL", "SETUSER", "pool", "on", ">hunter2", "~as1-*", *commands)
    node.execute_command("ACL", "SETUSER", "idle", "on", ">hunter2")
    round_trip(connect(f"redis://:{quote(PASSWORD, safe='')}@{where(member)}"))
    round_trip(connect(f"redis://pool:hunter2@{where(member)}"))
    wrong = "user or password is wrong or missing"
    for login, cause in [
        ("", wrong),
        (":hunter2@", wrong),
        ("pool:hunter22@", wrong),
        ("idle:hunter2@", "NOPERM"),
    ]:
        with pytest.raises(StoreError, match=cause) as error:
            connect(f"redis://{login}{where(member)}").exists(new_values(1))
        assert "hunter2" not in str(error.value)


def test_a_server_that_echoes_the_password_in_its_error_is_not_quoted(start, connect):
    with pytest.raises(StoreError, match="unknown command") as error:
        connect(f"redis://:hunter2@{where(start('--rename-command', 'AUTH', ''))}")
    assert "hunter2" not in str(error.value)


def certificate(folder, name):
    """Create a self-signed certificate that is valid only for 127.0.0.1."""
    files = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{HOST}"]
    outputs = ["-out", files[0], "-keyout", files[1]]
    subprocess.run([*command.split(), *names, *outputs], check=True, capture_output=True)
    return files


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_tls_verifies_both_sides(start, connect, program):
    theirs, ours, other = (certificate(start.folder, n) for n in ("server", "client", "other"))
    member = start(
        *("--tls-cert-file", theirs[0], "--tls-key-file", theirs[1]),
        *("--tls-ca-cert-file", ours[0], "--requirepass", "hunter2"),
        program=program,
        port_option="--tls-port",
    )
    url = f"rediss://:hunter2@{where(member)}?"
    trust, identity = f"ssl_ca_certs={theirs[0]}", f"ssl_certfile={ours[0]}&ssl_keyfile={ours[1]}"
    round_trip(connect(f"{url}{trust}&{identity}"))
    for bad, cause in [
        (f"{url}{identity}", "certificate verify failed"),
        (f"{url}ssl_ca_certs={other[0]}&{identity}", "certificate verify failed"),
        (f"{url.replace(HOST, 'localhost')}{trust}&{identity}", "Hostname mismatch"),
        (f"{url}{trust}", where(member)),
        (f"redis://:hunter2@{where(member)}", where(member)),
    ]:
        with pytest.raises(StoreError, match=cause):
            connect(bad).exists(new_values(1))

    for path in (theirs[0], *ours):  # as saved on Windows
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    round_trip(connect(f"{url}{trust}&{identity}"))
