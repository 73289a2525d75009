"""Test the pool's own eviction on real Redis servers that it shares with another application."""

import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
import redis

from ascend_store.backend.conformance import FULL, MISSING, OK, KiB, MiB, expect
from ascend_store_redis import memory
from tests.support import clients
from tests.support.backends.records import new_page, new_record
from tests.support.backends.redis_servers import (
    MANUALS_ACL,
    Cluster,
    admin,
    connect,
    start,
    wait_until,
    where,
)
from tests.support.fakes.memory_tier import chain
from tests.support.nodes import Nodes

__all__ = ["connect", "start"]  # fixtures

POLICIES = [
    "noeviction",
    *(f"volatile-{how}" for how in ("lru", "lfu", "random", "ttl")),
    *(f"allkeys-{how}" for how in ("lru", "lfu", "random")),
]
MAX_BYTES, PAGE_BYTES = 24 * MiB, 128 * KiB + 64
STRINGS_ONLY_ACL = "~as1-* +get +set +touch +exists +unlink"
WRITE_FOREVER = """
import mmap, sys
from ascend_store.backend.conformance import Client
from ascend_store.backend.driver import open_driver
from tests.support.backends.records import new_page
client = Client.register(open_driver(sys.argv[1]).connect(20), mmap.mmap(-1, 2 << 20))
while True:
    client.put([new_page(size) for size in (40_000, 140_000, 300_000)])
    print(flush=True)
"""


class Neighbour:
    """Another application on the server.

    Its keys are the least recently used, and half have a TTL.
    """

    def __init__(self, members):
        self.servers = [admin(member) for member in members]
        is_cluster = len(members) > 1
        self.client = (redis.RedisCluster if is_cluster else redis.Redis)(*members[0].address)
        self.keys = ["as1-not-a-page"]
        self.client.set(self.keys[0], "x")
        self.write(2 * MiB)

    def write(self, size_bytes):
        for i in range(size_bytes // (60 * KiB)):
            self.keys.append(key := f"neighbour:{len(self.keys)}")
            self.client.set(key, bytes(60 * KiB), ex=3600 if i % 2 else None)

    def used_bytes(self):
        return sum(server.info("memory")["used_memory"] for server in self.servers)

    def assert_unharmed(self):
        self.write(2 * MiB)
        assert all(self.client.exists(key) for key in self.keys)
        assert not any(server.info("stats")["evicted_keys"] for server in self.servers)


def login(members, acl=MANUALS_ACL):
    """Return a URL whose user has no CONFIG and no scripts."""
    for member in members:
        rules = f"on >pw {acl} +cluster|slots +asking"
        admin(member).execute_command("ACL", "SETUSER", "pool", *rules.split())
    return f"redis://pool:pw@{where(members[0])}"


def limited(start, policy="noeviction"):
    return start("--maxmemory", MAX_BYTES, "--maxmemory-policy", policy)


def flood(client, size_bytes):
    pages = [new_page(PAGE_BYTES) for _ in range(size_bytes // PAGE_BYTES)]
    for at in range(0, len(pages), 4):
        expect(client.put(pages[at : at + 4]), OK)
    return pages


def fill_with_unindexed_pages(member, size_bytes):
    """Store pages as a release with no index did, until the server is nearly or wholly full."""
    server, pages = redis.Redis(*member.address), []
    with suppress(redis.OutOfMemoryError):
        while server.info("memory")["used_memory"] < size_bytes:
            page = new_page(PAGE_BYTES, saved_at=1e9 + len(pages))
            server.set(*page)
            pages.append(page)
    return pages


@pytest.mark.parametrize("policy", POLICIES)
def test_the_newest_pages_are_shared_and_the_neighbour_is_unharmed(start, connect, policy):
    member = limited(start, policy)
    neighbour, url = Neighbour([member]), login([member])
    writer, reader, record = connect(url), connect(url), new_record()
    expect(writer.put(record), OK)
    pages = flood(writer, 2 * MAX_BYTES)
    expect(reader.get(pages[-40:] + record), OK)
    expect(reader.exists(pages[: len(pages) // 2]), MISSING)
    expect(writer.put(later := new_record()) + reader.get(later) + writer.remove(record), OK)
    expect(reader.exists(record), MISSING)
    neighbour.assert_unharmed()
    assert admin(member).acl_log() == []


@pytest.mark.parametrize("is_cluster", [False, True])
def test_many_writers_of_which_some_are_killed_keep_one_budget(start, connect, is_cluster):
    with ExitStack() as stack:
        options = ("--maxmemory", MAX_BYTES, "--maxmemory-policy", "allkeys-random")
        if is_cluster:
            members = stack.enter_context(Cluster(start.folder, *options)).members
        else:
            members = [start(*options)]
        neighbour, url = Neighbour(members), login(members)
        command, writers = [sys.executable, "-c", WRITE_FOREVER, url], []
        for _ in range(4):
            writers.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(writers[-1].kill)
        for writer in writers:
            for _ in range(40 * len(members)):
                assert writer.stdout.readline()
        for writer in writers:
            writer.kill()
            writer.wait()
        pages = flood(connect(url), MAX_BYTES * len(members))
        expect(connect(url).get(pages[-40:]), OK)
        neighbour.assert_unharmed()
        ours = {key for server in neighbour.servers for key in server.keys("as1-????????*-*-0")}
        assert len(ours - {key for key, _ in pages}) <= 4, "the dead writers' pages must go"


@pytest.mark.parametrize("option", ["", "?size=8MiB"])
def test_a_server_with_no_maxmemory_stops_growing(start, connect, monkeypatch, caplog, option):
    if not option:
        monkeypatch.setattr(memory, "DEFAULT_BYTES", 8 * MiB)
    neighbour = Neighbour([member := start()])
    before, client = neighbour.used_bytes(), connect(login([member]) + option)
    expect(client.get(flood(client, 32 * MiB)[-40:]), OK)
    assert neighbour.used_bytes() - before < 9 * MiB
    assert ("shows no maxmemory" in caplog.text) == (not option)
    neighbour.assert_unharmed()


@pytest.mark.parametrize(("how", "outcome"), [("exists", OK), ("get", OK), ("peek", MISSING)])
def test_a_hit_by_any_client_renews_a_page_and_a_peek_does_not(start, connect, how, outcome):
    member = start()
    writer, reader = (connect(f"redis://{where(member)}?size=8MiB") for _ in range(2))
    pages = flood(writer, 4 * MiB)
    if how == "peek":
        expect(reader.backend.peek([pages[0][0]]), OK)
    else:
        expect(getattr(reader, how)(pages[:1]), OK)
        (index,) = admin(member).keys("as1-index-pages-[0-9]*")
        wait_until(lambda: admin(member).zrange(index, -1, -1) == [pages[0][0]])
    flood(writer, 4 * MiB)
    assert writer.exists(pages[:2]) == [outcome, MISSING]


def test_records_are_bounded_too_and_those_in_use_stay(start, connect):
    client = connect(login([limited(start)]))
    pages, used, unused = flood(client, MiB), new_record(), new_record()
    expect(client.put(used + unused), OK)
    for _ in range(40):
        expect(client.put([new_record()[0] for _ in range(8)]) + client.exists(used), OK)
    expect(client.exists(pages), OK)
    expect(client.exists(unused), MISSING)


def test_an_idle_pool_shrinks_for_a_growing_neighbour_and_grows_back(start, connect):
    member = limited(start, "allkeys-lru")
    neighbour, client = Neighbour([member]), connect(login([member]))
    flood(client, MAX_BYTES)
    for _ in range(2):
        before = client.backend.status()["used_bytes"]
        neighbour.write(6 * MiB)
        wait_until(lambda: client.backend.status()["used_bytes"] < before - 2 * MiB)  # noqa: B023
    neighbour.assert_unharmed()
    expect(client.put([new_page(4 * MiB)]), FULL)
    assert "other keys" in client.backend.refusal
    neighbour.client.delete(*neighbour.keys)
    expect(client.put([new_page(4 * MiB)]), OK)


def test_a_page_larger_than_the_budget_is_refused_and_evicts_nothing(start, connect):
    client = connect(f"redis://{where(start())}?size=4MiB")
    pages = flood(client, 2 * MiB)
    expect(client.put([new_page(5 * MiB)]), FULL)
    assert "option size" in client.backend.refusal
    expect(client.get(pages), OK)


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru", "allkeys-lru"])
def test_a_server_full_of_unindexed_pages_serves_them_and_evicts_them_first(start, connect, policy):
    member, record = limited(start, policy), new_record()
    neighbour = Neighbour([member])
    redis.Redis(*member.address).set(*record[0])
    full_bytes = 2 * MAX_BYTES if policy == "noeviction" else MAX_BYTES - MiB
    old = fill_with_unindexed_pages(member, full_bytes)
    client = connect(f"redis://{where(member)}")
    for page in old:
        expect(client.get([page]), OK)
    expect(client.put(later := new_record()), OK)
    assert client.exists(old).count(OK) > 0.8 * len(old), "a record needs little room"
    expect(client.get(flood(client, 2 * MiB)), OK)
    expect(client.get(flood(client, MAX_BYTES)[-40:] + record + later), OK)
    expect(client.exists(old), MISSING)
    neighbour.assert_unharmed()


def test_a_server_with_no_maxmemory_keeps_as_much_as_it_had(start, connect, monkeypatch):
    monkeypatch.setattr(memory, "DEFAULT_BYTES", 4 * MiB)
    member = start()
    earlier = fill_with_unindexed_pages(member, MAX_BYTES)
    flood(client := connect(login([member])), 2 * MiB)
    expect(client.exists(earlier[len(earlier) // 4 :]), OK)
    flood(connect(login([member])), 2 * MAX_BYTES)
    assert admin(member).info("memory")["used_memory"] < 1.25 * MAX_BYTES


def test_unindexed_pages_are_evicted_in_the_order_of_their_saving(start, connect):
    old = fill_with_unindexed_pages(member := start(), 16 * MiB)
    client = connect(f"redis://{where(member)}?size=8MiB")
    flood(client, MiB)
    found = client.exists(old)
    assert found == sorted(found, reverse=True) and set(found) == {MISSING, OK}


def test_pages_whose_index_is_lost_are_evicted_all_the_same(start, connect):
    member = limited(start)
    lost = flood(first := connect(url := login([member])), MAX_BYTES)
    first.backend.close()
    admin(member).delete(*admin(member).keys("as1-index-*"))
    client = connect(url)
    expect(client.get(flood(client, MAX_BYTES)[-40:]), OK)
    expect(client.exists(lost), MISSING)


@pytest.mark.parametrize("acl", [f"{MANUALS_ACL} -info", STRINGS_ONLY_ACL])
def test_a_login_that_cannot_see_the_limit_learns_it_from_an_error(start, connect, acl):
    member = limited(start)
    neighbour, client = Neighbour([member]), connect(login([member], acl))
    pages = flood(client, 2 * MAX_BYTES)
    expect(client.get(pages[-40:]) + client.put(new_record()), OK)
    neighbour.assert_unharmed()
    assert (admin(member).ttl(pages[-1][0]) > 0) == (acl == STRINGS_ONLY_ACL)


def test_two_nodes_keep_sharing_through_a_server_that_may_not_evict(start, nodes, tmp_path):
    member = limited(start)
    neighbour, url = Neighbour([member]), login([member])
    with Nodes(tmp_path / "other") as other:
        for node in (nodes, other):
            node.serve("16MiB", backend=url, tier_timeout=20)
            node.settled()
        with clients.Client(nodes) as writer, clients.Client(other) as reader:
            for number in range(8):
                keys = chain(number, 64)
                assert writer.save(keys) is None
                nodes.settled()
            wait_until(lambda: reader.tiers(keys) == "3" * len(keys))
            assert reader.load(keys) is None
    tier = nodes.status()["backend"]
    assert MAX_BYTES // 4 < tier["used_bytes"] < MAX_BYTES // 2
    neighbour.assert_unharmed()
