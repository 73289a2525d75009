"""The conformance tests for a store whose servers stall or die."""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from mmap import mmap
from multiprocessing.connection import Connection
from pathlib import Path
from typing import ClassVar

import pytest

from ascend_store.backend import Backend, Driver, Result, Servers
from ascend_store.backend.conformance.client import (
    FAILED,
    OK,
    Client,
    KiB,
    MiB,
    Value,
    expect,
    new_values,
)
from ascend_store.backend.conformance.data import DataConformance

_CALLS = ("exists", "get", "put", "remove")


class Child:
    """A backend client that runs in a child process, so that a test can kill it if it hangs. A
    thread would not do, because a storage library may hang while it holds the GIL.
    """

    def __init__(self, suite: "Conformance", url: str) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._pipe, child_pipe = context.Pipe()
        arguments = (
            child_pipe,
            dict(os.environ),
            suite.driver,
            url,
            dict(suite.env),
            suite.timeout_s,
        )
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        child_pipe.close()

    def start_call(self, call: str, values: Sequence[Value]) -> None:
        """Start a call of the `Client` method named `call`. The first call also connects."""
        self._pipe.send((call, values))

    def wait_for_results(self, deadline: float) -> list[Result]:
        """Return the results of `start_call`. An exception, a crash or a hang gives `[FAILED]`."""
        try:
            is_in_time = self._pipe.poll(max(0, deadline - time.monotonic()))
            reply: list[Result] | str = self._pipe.recv() if is_in_time else [FAILED]
        except (EOFError, ConnectionError):
            return [FAILED]
        assert not isinstance(reply, str), reply
        return reply

    def call(self, call: str, values: Sequence[Value], timeout_s: float) -> list[Result]:
        self.start_call(call, values)
        return self.wait_for_results(time.monotonic() + timeout_s)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(
    pipe: Connection,
    environ: Mapping[str, str],
    driver: type[Driver],
    url: str,
    env: Mapping[str, str],
    timeout_s: float,
) -> None:
    os.environ.clear()  # The inherited environment dates from the fork server's start.
    os.environ.update(environ)
    client = None
    while True:
        call, values = pipe.recv()
        try:
            client = client or Client.register(driver(url, env).connect(timeout_s), mmap(-1, MiB))
            pipe.send(getattr(client, call)(values))
        except AssertionError as error:
            pipe.send(str(error))
        except Exception as error:
            print(f"{call}: {error!r}", flush=True)
            pipe.send([FAILED])


class Conformance(DataConformance):
    """Runs the data tests against the driver's real servers, and also stalls and kills them."""

    driver: ClassVar[type[Driver]]
    """The driver to test. Child processes import it, so it cannot be defined in the test file."""
    env: ClassVar[Mapping[str, str]] = {}
    timeout_s: ClassVar[float] = 2.0
    """The timeout for `connect` in the fault tests. A call that takes twice as long has hung."""

    @classmethod
    def make_servers(cls, folder: Path) -> Servers:
        return cls.driver.servers(folder, "127.0.0.1", cls.memory_bytes)

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls) -> Iterator[Servers]:
        """Start the store's servers, which all tests share, and yield them.

        They get a temporary folder of their own, because the path of pytest's `tmp_path` is too
        long for a unix socket.
        """
        with tempfile.TemporaryDirectory() as folder, cls.make_servers(Path(folder)) as servers:
            yield servers

    @pytest.fixture
    def backend(self, servers: Servers) -> Iterator[Backend]:
        with closing(self.driver(servers.url, self.env).connect(self.patience_s)) as backend:
            yield backend

    @pytest.fixture
    def children(self, servers: Servers) -> Iterator[Callable[[], Child]]:
        with ExitStack() as stack:
            yield lambda: stack.enter_context(closing(Child(self, servers.url)))

    def test_stopped_servers_are_an_outage_that_ends_when_they_resume(
        self, servers: Servers, children: Callable[[], Child]
    ) -> None:
        stored = self._store_with_a_fresh_client(servers)
        unconnected, clients = children(), self._connect(children, len(_CALLS), stored)
        servers.signal(signal.SIGSTOP)
        try:
            for member in servers.members:
                assert member.process is not None
                os.waitid(os.P_PID, member.process.pid, os.WSTOPPED | os.WNOWAIT)
            self._expect_an_outage(clients, unconnected, stored)
        finally:
            servers.signal(signal.SIGCONT)
        self._store_with_a_fresh_client(servers)
        children().call("get", stored, self.patience_s)  # A hit must have the right bytes.

    def test_killed_servers_are_an_outage_that_ends_when_they_restart(
        self, servers: Servers, children: Callable[[], Child]
    ) -> None:
        stored = self._store_with_a_fresh_client(servers)
        unconnected = children()
        idle, *clients = self._connect(children, 1 + len(_CALLS), stored)
        servers.kill()
        try:
            self._expect_an_outage(clients, unconnected, stored)
        finally:
            servers.start()
        fresh = self._store_with_a_fresh_client(servers)
        expect(idle.call("get", fresh, 2 * self.timeout_s), OK, FAILED)
        children().call("get", stored, self.patience_s)  # A hit must have the right bytes.

    def _store_with_a_fresh_client(self, servers: Servers) -> list[Value]:
        values: list[Value] = []

        def a_fresh_client_works() -> bool:
            values[:] = new_values(*[16 * KiB] * 8)
            with closing(Child(self, servers.url)) as child:
                calls = ("put", "exists", "get")
                return all(set(child.call(c, values, self.patience_s)) == {OK} for c in calls)

        self.wait_until(a_fresh_client_works)
        return values

    def _connect(
        self, children: Callable[[], Child], count: int, stored: list[Value]
    ) -> list[Child]:
        clients = [children() for _ in range(count)]
        for client in clients:
            expect(client.call("get", stored, self.patience_s), OK)
        return clients

    def _expect_an_outage(
        self, clients: list[Child], unconnected: Child, stored: list[Value]
    ) -> None:
        """Assert that, while the store is down, every put, remove and new connection fails in time.

        `exists` and `get` may either fail or succeed, since a library may read from shared memory
        that it has already mapped.
        """
        batches = (stored, stored, new_values(16 * KiB, 16 * KiB), stored)
        for client, call, values in zip(clients, _CALLS, batches, strict=True):
            client.start_call(call, values)
        unconnected.start_call("exists", stored)
        deadline = time.monotonic() + 2 * self.timeout_s
        exists, get, put, remove, connect = (
            c.wait_for_results(deadline) for c in (*clients, unconnected)
        )
        for client in (*clients, unconnected):
            client.close()
        expect(exists + get, OK, FAILED)
        expect(put + remove + connect, FAILED)
