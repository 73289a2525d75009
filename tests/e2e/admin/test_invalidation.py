"""`invalidate` takes effect on every node or fails. The nodes, command and Redis are real."""

import signal
from contextlib import ExitStack

import pytest
import redis

from ascend_store.backend.driver import find_driver
from ascend_store.cli.options import Exit
from ascend_store.core.backend import is_record
from tests.support import admin
from tests.support.cli import Cli
from tests.support.nodes import Nodes, eventually
from tests.support.ranks import Engine, ModelLayer, prompt

MODEL, HIT = [ModelLayer()], 256


class Site:
    """A set of nodes that share one Redis, as their backend or for their fleet."""

    def __init__(self, folder, servers, stack):
        self.folder, self.servers, self._stack = folder, servers, stack
        self.redis = redis.Redis.from_url(servers.url)

    def start(self, name, role="backend", has_disk=False):
        node = self._stack.enter_context(Nodes(self.folder / name))
        disk = {"disk": self.folder / f"{name}-disk", "disk_size": "16MiB"} if has_disk else {}
        node.serve("8MiB", node_name=name, tier_timeout=20, **{role: self.servers.url}, **disk)
        node.settled()
        if role == "fleet":
            eventually(lambda: admin.admin_status(node)["fleet"]["state"] == "up")
        return node

    def lose_records(self):
        self.redis.delete(*(key for key in self.redis.scan_iter() if is_record(key.decode())))


@pytest.fixture
def site(tmp_path):
    with (
        find_driver("redis").servers(tmp_path, "127.0.0.1", 64 << 20) as servers,
        ExitStack() as stack,
    ):
        yield Site(tmp_path, servers, stack)


def hit(node, saves=False):
    """Return the hit of a new engine, which remembers no epoch."""
    with Engine(MODEL, [node], name="m") as engine:
        num_tokens = engine.ask(HIT + 1, saves=saves)
    node.settled()
    return num_tokens


def invalidate(node, *flags, status=0):
    """Run the command, and return what it writes to stderr."""
    return Cli(node.dir).run("invalidate", "--model", "m", *flags, status=status).stderr


def stop(node):
    node.process.terminate()
    node.process.wait()


def test_an_idle_node_invalidates_above_the_epochs_of_a_busy_one(site):
    a, b = site.start("a"), site.start("b")
    assert hit(a) == 0
    with admin.client(a) as api:
        for _ in range(12):
            assert list(api.invalidate(model="m").nodes) == ["a", "b"]
    assert (hit(a, saves=True), hit(a)) == (0, HIT)
    with admin.client(a) as first, admin.client(b) as second:
        (namespace,) = first.list_namespaces()
        assert not second.invalidate(namespace.id).unreached
    assert (hit(a), hit(b)) == (0, 0)


def test_a_model_is_invalidated_in_the_namespaces_that_only_another_node_knows(site):
    a, b = site.start("a"), site.start("b")
    for release in range(29):  # One roster entry has no room for so many.
        with Engine(MODEL, [b], name="m", fields={"release": release}) as engine:
            engine.ask(HIT + 1, saves=False)
    assert (hit(b, saves=True), hit(b)) == (0, HIT)
    with Engine(MODEL, [b], name="other") as other, admin.client(a) as api:
        other.ask(HIT + 1)
        assert len(api.invalidate(model="m").rules) == 30
        assert (hit(b), other.ask(HIT + 1)) == (0, HIT)


def test_a_model_is_invalidated_in_a_namespace_that_no_running_node_knows(site):
    a, b = site.start("a"), site.start("b")
    hit(a)
    with Engine(MODEL, [b], name="m", tenant="other") as engine:
        engine.ask(HIT + 1)
    b.settled()
    stop(b)
    invalidate(a)
    with Engine(MODEL, [site.start("c")], name="m", tenant="other") as engine:
        engine.ask(HIT + 1, saves=False)
        assert engine.misses() == {"invalidated": HIT}


def test_invalidate_fails_while_the_backend_refuses_writes_and_spreads_afterwards(site):
    a, b = site.start("a"), site.start("b")
    assert (hit(a, saves=True), hit(b)) == (0, HIT)
    site.redis.config_set("min-replicas-to-write", 1)
    assert "refuses writes" in invalidate(a, status=Exit.FAILED)
    assert hit(a) == 0
    site.redis.config_set("min-replicas-to-write", 0)
    eventually(lambda: hit(b) == 0)


def test_invalidate_names_an_unconfirmed_node_until_that_node_is_forgotten(site):
    a, b, c = site.start("a"), site.start("b"), site.start("c")
    assert (hit(a, saves=True), hit(b), hit(c)) == (0, HIT, HIT)
    stop(c)
    b.process.send_signal(signal.SIGSTOP)
    said = invalidate(a, status=Exit.UNREACHED)
    assert "node b " in said and "node c " not in said
    b.kill()
    assert "node b " in invalidate(a, "--forget-absent")
    assert not invalidate(a)


def test_a_new_node_loads_no_earlier_page_from_a_backend_that_has_lost_every_record(site):
    a = site.start("a")
    hit(a, saves=True)
    invalidate(a)
    stop(a)
    site.lose_records()
    b = site.start("b")
    with Engine(MODEL, [b], name="m") as engine:
        engine.ask(HIT + 1, saves=False)
        assert engine.misses() == {"invalidated": HIT}
    assert (hit(b, saves=True), hit(site.start("c"))) == (0, HIT)


def test_a_prefetch_whose_pages_do_not_arrive_fails(site):
    a = site.start("a")
    hit(a, saves=True)
    cli, tokens = Cli(a.dir), ",".join(map(str, prompt(HIT + 1)))
    cli.run("evict", "--tokens", tokens)
    site.servers.kill()
    assert "backend_down" in cli.text("prefetch", "--tokens", tokens, status=Exit.FAILED)


def test_a_fleet_waits_for_a_stopped_node_with_a_disk_and_for_no_other(site):
    a, b = site.start("a", "fleet"), site.start("b", "fleet", has_disk=True)
    c = site.start("c", "fleet")
    hit(a, saves=True)
    stop(b)
    stop(c)
    with admin.client(a) as api:
        eventually(lambda: not api.status().unreached)
        assert [each.node for each in api.invalidate(model="m").unreached] == ["b"]
        site.redis.flushall()
        assert [each.node for each in api.invalidate(model="m").unreached] == ["b"]
        assert not api.invalidate(model="m", forget_absent=True).unreached
        assert not api.invalidate(model="m").unreached
        assert [rule.name.partition("/")[0] for rule in api.list_rules()] == ["invalidation"]
