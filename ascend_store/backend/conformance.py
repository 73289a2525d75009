"""The tests that every backend must pass, ours or a third party's. This module needs pytest.

    class TestMine(Conformance):
        driver = MyDriver

A store with no servers subclasses `DataConformance`, and writes the fixture `backend`.
"""

import multiprocessing
import os
import random
import signal
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from mmap import mmap
from multiprocessing.connection import Connection
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

from ascend_store.backend import Backend, Driver, Item, Result, Servers

OK, MISSING, FULL, FAILED = Result.OK, Result.MISSING, Result.FULL, Result.FAILED
KiB, MiB = 1 << 10, 1 << 20

Value = tuple[str, bytes]
"""A key and its bytes."""

_GUARD = b"\xa5" * 61  # an odd length, so that no backend gets by on aligned ranges
_CALLS = ("exists", "get", "put", "remove")


def new_values(*sizes: int) -> list[Value]:
    """Random bytes, under keys that no store has seen."""
    return [(f"as1-{uuid.uuid4().hex}-0", random.randbytes(size)) for size in sizes]


def expect(results: Iterable[Result], *allowed: Result) -> None:
    counts = Counter(results)
    assert counts and counts.keys() <= set(allowed), f"got {dict(counts)}, expected {allowed}"


class Client:
    """Calls a backend on ranges of its own, with guard bytes between them. For one thread."""

    def __init__(self, backend: Backend, memory: memoryview) -> None:
        self.backend = backend
        self.memory = memory
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data

    @classmethod
    def register(cls, backend: Backend, memory: mmap) -> "Client":
        client = cls(backend, memoryview(memory))
        backend.register(client.address, len(memory))
        return client

    def exists(self, values: Sequence[Value]) -> list[Result]:
        return self.backend.exists([key for key, _ in values])

    def remove(self, values: Sequence[Value]) -> list[Result]:
        return self.backend.remove([key for key, _ in values])

    def put(self, values: Sequence[Value]) -> list[Result]:
        items = self._lay_out(values)
        results = self.backend.put(items)
        self._lay_out([(key, bytes(len(data))) for key, data in values])  # as the node reuses them
        return results

    def read(self, values: Sequence[Value]) -> list[tuple[Result, bytes]]:
        """What the store has under those keys, read into ranges as long as those values."""
        items = self._lay_out([(key, bytes(len(data))) for key, data in values])
        results = self.backend.get_into(items)
        for key, address, size_bytes in items:
            for start in (address - len(_GUARD), address + size_bytes):
                assert Item(key, start, len(_GUARD)).view() == _GUARD, "wrote outside a range"
        return [(result, bytes(item.view())) for result, item in zip(results, items, strict=True)]

    def get(self, values: Sequence[Value]) -> list[Result]:
        """Fails the test if a hit is not that value."""
        found = self.read(values)
        pairs = zip(found, values, strict=True)
        wrong = [key for (result, got), (key, data) in pairs if result is OK and got != data]
        assert not wrong, f"a hit with the wrong bytes: {wrong[:3]}"
        return [result for result, _ in found]

    def _lay_out(self, values: Sequence[Value]) -> list[Item]:
        items, end = [], len(_GUARD)
        self.memory[:end] = _GUARD
        for key, data in values:
            items.append(Item(key, self.address + end, len(data)))
            start, end = end, end + len(data) + len(_GUARD)
            self.memory[start:end] = data + _GUARD
        return items


class DataConformance:
    """What a healthy store must do."""

    memory_bytes: ClassVar[int] = 256 * MiB
    """The store's capacity. It must hold a value of `largest_bytes`."""
    largest_bytes: ClassVar[int] = 40 * MiB + 64
    patience_s: ClassVar[float] = 60.0
    """How long the store may take to make room, or to recover."""

    @pytest.fixture
    def backend(self) -> Iterator[Backend]:
        """A new client for each test, on which `register` has not been called."""
        raise NotImplementedError

    @pytest.fixture
    def memory(self) -> mmap:
        return mmap(-1, max(self.largest_bytes + MiB, 32 * MiB))

    @pytest.fixture
    def client(self, memory: mmap, backend: Backend) -> Client:
        return Client.register(backend, memory)

    def test_values_of_many_sizes_come_back_whole(self, client: Client) -> None:
        mixed = new_values(1, 2, 63, 4 * KiB, 64 * KiB + 64, 720 * KiB + 1, MiB, 4 * MiB - 1)
        for values in (mixed, new_values(self.largest_bytes)):
            expect(client.put(values), OK)
            expect(client.exists(values), OK)
            expect(client.get(values[::-1]), OK)
            expect(client.remove(values), OK)

    def test_keys_that_differ_only_in_case_or_at_the_255th_place_are_distinct(
        self, client: Client
    ) -> None:
        stem = f"{uuid.uuid4().hex}_-".ljust(254, "x")
        values = [(stem + last, random.randbytes(100)) for last in ("a", "A", "b", "")]
        expect(client.put(values), OK)
        expect(client.get(values), OK)

    def test_a_miss_is_a_miss_alone_and_among_hits(self, client: Client) -> None:
        values = new_values(*[64 * KiB] * 5)
        expect(client.exists(values), MISSING)
        expect(client.get(values), MISSING)
        expect(client.put(values[1::2]), OK)
        peeked = client.backend.peek([key for key, _ in values])
        for results in (peeked, client.exists(values), client.get(values)):
            expect(results[::2], MISSING)
            expect(results[1::2], OK)

    def test_an_empty_batch_has_no_results(self, client: Client) -> None:
        assert client.exists([]) == client.put([]) == client.get([]) == client.remove([]) == []

    def test_a_huge_batch_has_each_result_in_its_place(self, client: Client) -> None:
        values = new_values(*[100] * 10_500)
        stored, absent = values[:5000] + values[5100:], values[5000:5100]
        expect(client.put(stored), OK)
        for results in (client.exists(values), client.get(values)):
            expect(results[:5000] + results[5100:], OK)
            expect(results[5000:5100], MISSING)
        expect(client.remove(stored + absent), OK)
        expect(client.exists(values), MISSING)

    def test_a_repeated_key_fills_each_of_its_ranges(self, client: Client) -> None:
        a, b, absent = new_values(*[64 * KiB] * 3)
        expect(client.put([a, b, a, a]), OK)
        batch = [a, absent, b, a, absent, a]
        assert client.exists(batch) == client.get(batch) == [OK, MISSING, OK, OK, MISSING, OK]
        expect(client.remove(batch), OK)

    def test_a_second_put_leaves_one_whole_value_and_spoils_no_other_key(
        self, client: Client
    ) -> None:
        first, other = new_values(MiB, MiB)
        second = (first[0], random.randbytes(MiB))
        expect(client.put([first]), OK)
        expect(client.put([second, other]), OK)
        is_whole = client.read([first])[0] in [(OK, first[1]), (OK, second[1])]
        assert is_whole, "the key holds neither value"
        expect(client.get([other]), OK)

    @pytest.mark.parametrize("use", ["exists", "get"])
    def test_a_key_that_was_just_used_can_be_removed_and_put_afresh(
        self, client: Client, use: str
    ) -> None:
        """That is how a corrupt value is replaced, and a use takes a lease in some stores."""
        corrupt, absent = new_values(64 * KiB, 1)
        expect(client.put([corrupt]), OK)
        expect(getattr(client, use)([corrupt]), OK)
        expect(client.remove([corrupt, absent]), OK)
        expect(client.exists([corrupt]) + client.get([corrupt]), MISSING)
        fresh = [(corrupt[0], random.randbytes(65 * KiB))]
        expect(client.put(fresh), OK)
        expect(client.get(fresh), OK)

    @pytest.mark.parametrize("size_bytes", [1, 256 * KiB - 1, 256 * KiB + 1, MiB])
    def test_a_range_of_the_wrong_size_is_refused_and_its_neighbours_are_served(
        self, client: Client, size_bytes: int
    ) -> None:
        before, value, after = values = new_values(*[256 * KiB] * 3)
        expect(client.put(values), OK)
        results = client.get([before, (value[0], bytes(size_bytes)), after])
        assert results == [OK, Result.WRONG_SIZE, OK], results
        expect(client.get(values), OK)

    def test_threads_share_one_client(self, client: Client) -> None:
        common = new_values(*[64 * KiB] * 4)
        expect(client.put(common), OK)

        def work(number: int) -> None:
            own = Client(client.backend, client.memory[number * 4 * MiB :][: 4 * MiB])
            for _ in range(10):
                values = new_values(100 + number, 64 * KiB, 300 * KiB)
                expect(own.exists(values), MISSING)
                expect(own.put(values + common), OK)
                expect(own.exists(common + values) + own.get(common + values), OK)
                expect(own.remove(values), OK)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(work, range(8)))

    def test_a_full_store_loses_whole_values_and_makes_room(self, client: Client) -> None:
        noise, stem = random.randbytes(MiB), uuid.uuid4().hex

        def batch(number: int) -> list[Value]:
            cuts = range(4 * number, 4 * number + 4)
            return [(f"{stem}-{cut}", noise[cut:] + noise[:cut]) for cut in cuts]

        numbers = range(2 * self.memory_bytes // (4 * MiB))
        expect([result for n in numbers for result in client.put(batch(n))], OK, FULL)
        found = [result for n in numbers for result in client.get(batch(n))]
        expect(found, OK, MISSING)
        assert OK in found, "the store kept nothing"
        assert MISSING in found, "the store is larger than memory_bytes, so it was never full"

        def takes_new_values() -> bool:
            values = new_values(*[MiB] * 4)
            return client.put(values) == client.get(values) == [OK] * 4

        self.wait_until(takes_new_values)
        for n in numbers:
            expect(client.remove(batch(n)), OK)

    def wait_until(self, holds: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self.patience_s
        while not holds():
            assert time.monotonic() < deadline, f"never true: {holds.__name__}"
            time.sleep(0.2)


class Child:
    """A client in a process that can be killed, as in the node: a library may hang with the GIL."""

    def __init__(self, suite: "Conformance", url: str) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, dict(os.environ), suite.driver, url, dict(suite.env), suite.timeout_s)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, call: str, values: Sequence[Value]) -> None:
        """The first call connects."""
        self._pipe.send((call, values))

    def answer(self, deadline: float) -> list[Result]:
        """An exception, a crash and a hang are all `FAILED`."""
        try:
            is_in_time = self._pipe.poll(max(0, deadline - time.monotonic()))
            answer: list[Result] | str = self._pipe.recv() if is_in_time else [FAILED]
        except (EOFError, ConnectionError):
            return [FAILED]
        assert not isinstance(answer, str), answer
        return answer

    def call(self, call: str, values: Sequence[Value], timeout_s: float) -> list[Result]:
        self.ask(call, values)
        return self.answer(time.monotonic() + timeout_s)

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
    os.environ.clear()  # it is as old as the fork server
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
    """The same against the driver's real servers, which are then killed, stopped and restarted."""

    driver: ClassVar[type[Driver]]
    """Child processes import it by name, so it cannot be defined in the test file."""
    env: ClassVar[Mapping[str, str]] = {}
    timeout_s: ClassVar[float] = 2.0
    """What `connect` is given in the tests of faults. After twice this, a call counts as hung."""

    @classmethod
    def make_servers(cls, folder: Path) -> Servers:
        return cls.driver.servers(folder, "127.0.0.1", cls.memory_bytes)

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls) -> Iterator[Servers]:
        """Shared by the tests. Not in `tmp_path`, which is too long for a unix socket's name."""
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
        late, clients = children(), self._connect(children, len(_CALLS), stored)
        servers.signal(signal.SIGSTOP)
        try:
            for member in servers.members:
                assert member.process is not None
                os.waitid(os.P_PID, member.process.pid, os.WSTOPPED | os.WNOWAIT)
            self._expect_an_outage(clients, late, stored)
        finally:
            servers.signal(signal.SIGCONT)
        self._store_with_a_fresh_client(servers)
        children().call("get", stored, self.patience_s)  # they may be lost, but not wrong

    def test_killed_servers_are_an_outage_that_ends_when_they_restart(
        self, servers: Servers, children: Callable[[], Child]
    ) -> None:
        stored = self._store_with_a_fresh_client(servers)
        late = children()
        idle, *clients = self._connect(children, 1 + len(_CALLS), stored)
        servers.kill()
        try:
            self._expect_an_outage(clients, late, stored)
        finally:
            servers.start()
        fresh = self._store_with_a_fresh_client(servers)
        expect(idle.call("get", fresh, 2 * self.timeout_s), OK, FAILED)
        children().call("get", stored, self.patience_s)  # they may be lost, but not wrong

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

    def _expect_an_outage(self, clients: list[Child], late: Child, stored: list[Value]) -> None:
        """A read may still be served from what the client has mapped. A change cannot be made."""
        batches = (stored, stored, new_values(16 * KiB, 16 * KiB), stored)
        for client, call, values in zip(clients, _CALLS, batches, strict=True):
            client.ask(call, values)
        late.ask("exists", stored)
        deadline = time.monotonic() + 2 * self.timeout_s
        exists, get, put, remove, connect = (c.answer(deadline) for c in (*clients, late))
        for client in (*clients, late):
            client.close()
        expect(exists + get, OK, FAILED)
        expect(put + remove + connect, FAILED)
