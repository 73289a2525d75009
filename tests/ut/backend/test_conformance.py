"""The conformance suite passes a correct backend and fails broken ones.

The base class that backends share is also tested here.
"""

import ctypes
import sys
from mmap import mmap

import pytest

from ascend_store.backend import Result, conformance, driver
from ascend_store.backend.conformance import Client, DataConformance, MiB, new_values
from ascend_store.core.errors import SettingsError
from tests.support.fakes.backend import MISSING, OK, WRONG_SIZE, InMemory


class TestInMemory(DataConformance):
    memory_bytes = InMemory.capacity_bytes
    largest_bytes = 5 * MiB
    patience_s = 0.0

    @pytest.fixture
    def backend(self):
        return InMemory()


class DropsTheLastByte(InMemory):
    def load(self, item, value):
        return super().load(item, value[:-1] + b"\0")


class KeepsTheCallersMemory(InMemory):
    def store(self, item):
        self.values[item.key] = item.view()
        return OK


class OverrunsAShortRange(InMemory):
    def load(self, item, value):
        ctypes.memmove(item.address, value, len(value))
        return super().load(item, value)


class AcceptsALongRange(InMemory):
    def load(self, item, value):
        return super().load(item, value.ljust(item.size_bytes, b"\0"))


class FillsOneRangeOfAKey(InMemory):
    def get_into(self, items):
        return self._each_once(self._get_into, [item.key for item in items], items)


class FailsAHugeBatch(InMemory):
    max_keys = 1 << 20

    def _put(self, items):
        return super()._put(items) if len(items) <= 10_000 else [Result.FAILED] * len(items)


class OnlySaysThatItRemoves(InMemory):
    def _remove(self, keys):
        return [OK] * len(keys)


class NeverEvicts(InMemory):
    def store(self, item):
        is_full = self.used_bytes + item.size_bytes > self.capacity_bytes
        return Result.FULL if is_full else super().store(item)


SUITE = TestInMemory
WRONG_SIZES = SUITE.test_a_range_of_the_wrong_size_is_refused_and_its_neighbours_are_served
REMOVAL = SUITE.test_a_key_that_was_just_used_can_be_removed_and_put_afresh


@pytest.mark.parametrize(
    ("broken", "test", "arguments", "complaint"),
    [
        (DropsTheLastByte, SUITE.test_values_of_many_sizes_come_back_whole, (), "wrong bytes"),
        (KeepsTheCallersMemory, SUITE.test_values_of_many_sizes_come_back_whole, (), "wrong bytes"),
        (OverrunsAShortRange, WRONG_SIZES, (256 * conformance.KiB - 30,), "outside a range"),
        (AcceptsALongRange, WRONG_SIZES, (MiB,), "wrong bytes"),
        (
            FillsOneRangeOfAKey,
            SUITE.test_a_repeated_key_fills_each_of_its_ranges,
            (),
            "wrong bytes",
        ),
        (FailsAHugeBatch, SUITE.test_a_huge_batch_has_each_result_in_its_place, (), "FAILED"),
        (OnlySaysThatItRemoves, REMOVAL, ("get",), "expected .*MISSING"),
        (NeverEvicts, SUITE.test_a_full_store_loses_whole_values_and_makes_room, (), "never true"),
    ],
)
def test_the_suite_fails_a_broken_backend(broken, test, arguments, complaint):
    with pytest.raises(AssertionError, match=complaint):
        test(SUITE(), Client.register(broken(), mmap(-1, 8 * MiB)), *arguments)


def test_a_subclass_is_given_each_key_once_in_batches_of_max_keys():
    batches = []

    class Recording(InMemory):
        max_keys = 2

        def _exists(self, keys):
            batches.append(keys)
            return [OK if key == "b" else MISSING for key in keys]

    assert Recording().exists([]) == []
    assert Recording().exists(list("abacb")) == [MISSING, OK, MISSING, MISSING, OK]
    assert batches == [["a", "b"], ["c"]]


def test_one_key_requested_at_two_sizes_is_answered_for_each():
    client = Client.register(InMemory(), mmap(-1, MiB))
    (right,) = new_values(100)
    short = (right[0], bytes(99))
    client.put([right])
    assert client.get([short, right, short, right]) == [WRONG_SIZE, OK, WRONG_SIZE, OK]
    assert client.get([right, short, right]) == [OK, WRONG_SIZE, OK]


def test_too_few_results_are_an_error_and_never_shift_onto_other_keys():
    class Short(InMemory):
        def _exists(self, keys):
            return [OK]

    with pytest.raises(ValueError, match="shorter"):
        Short().exists(["a", "b"])


def test_an_unknown_backend_is_refused_with_the_known_ones_and_without_its_password():
    with pytest.raises(SettingsError, match=r"no backend 'reddis'.* mooncake, redis") as error:
        driver.open_driver("reddis://:hunter2@host")
    assert "hunter2" not in str(error.value)


def test_the_error_for_a_missing_library_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(SettingsError, match=r"needs its library: pip install .*redis"):
        driver.open_driver("redis://host")
