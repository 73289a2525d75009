"""The conformance tests for a healthy store."""

import random
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from mmap import mmap
from typing import ClassVar

import pytest

from ascend_store.backend import Backend, Result
from ascend_store.backend.conformance.client import (
    FULL,
    MISSING,
    OK,
    Client,
    KiB,
    MiB,
    Value,
    expect,
    new_values,
)


class DataConformance:
    """Tests what a healthy store must do. A subclass provides the fixture `backend`."""

    memory_bytes: ClassVar[int] = 256 * MiB
    """The store's capacity. It must hold a value of `largest_bytes`."""
    largest_bytes: ClassVar[int] = 40 * MiB + 64
    patience_s: ClassVar[float] = 60.0
    """The longest that a test waits for the store to evict values when it is full, or to recover
    from an outage.
    """

    @pytest.fixture
    def backend(self) -> Iterator[Backend]:
        """Yield a new client for each test, on which `register` has not been called."""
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
        """Test that a key can be removed and put again right after it was used, which is how the
        pool replaces a corrupt value.

        A store may fail this test if it protects a key from removal for some time (a lease) after
        each use.
        """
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
            thread_client = Client(client.backend, client.memory[number * 4 * MiB :][: 4 * MiB])
            for _ in range(10):
                values = new_values(100 + number, 64 * KiB, 300 * KiB)
                expect(thread_client.exists(values), MISSING)
                expect(thread_client.put(values + common), OK)
                expect(
                    thread_client.exists(common + values) + thread_client.get(common + values), OK
                )
                expect(thread_client.remove(values), OK)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(work, range(8)))

    def test_a_full_store_loses_whole_values_and_makes_room(self, client: Client) -> None:
        random_bytes, stem = random.randbytes(MiB), uuid.uuid4().hex

        def batch(number: int) -> list[Value]:
            offsets = range(4 * number, 4 * number + 4)
            return [
                (f"{stem}-{offset}", random_bytes[offset:] + random_bytes[:offset])
                for offset in offsets
            ]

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

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Call `condition` until it returns True. Fail the test after `patience_s`."""
        deadline = time.monotonic() + self.patience_s
        while not condition():
            assert time.monotonic() < deadline, f"never true: {condition.__name__}"
            time.sleep(0.2)
