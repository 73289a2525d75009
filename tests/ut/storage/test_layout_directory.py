"""Test the directory of layouts that each lower tier stores for a model."""

import ctypes

import pytest

from ascend_store.core.backend import Result
from ascend_store.core.pages import LayoutCompatKey, LayoutEntry
from ascend_store.node.tiers.layout_registry import LayoutDirectory
from ascend_store.storage import layout_directory
from tests.support.fakes.backend import InMemory

KEY = bytes(range(16))
A, B, C = (LayoutEntry(name.encode()) for name in "abc")


@pytest.fixture
def store():
    return InMemory()


@pytest.fixture
def exchange(store):
    scratch = ctypes.create_string_buffer(layout_directory.SCRATCH_BYTES)
    return lambda ours, key=KEY: layout_directory.exchange(
        store, ctypes.addressof(scratch), key, ours
    )


def test_nodes_learn_each_others_layouts_of_one_model(exchange, store):
    assert exchange({A: 1}) == {A: 1}
    assert exchange({C: 1}, key=bytes(16)) == {C: 1}
    assert exchange({A: 2, B: 2}) == exchange({}) == {A: 1, B: 2}
    assert len(store.values) == 3


def test_a_layout_in_use_is_renewed_and_keeps_one_slot(exchange, store):
    for now in range(0, 100_000, 1000):
        assert exchange({A: now}) == {A: now}
    assert len(store.values) == 1


def test_the_least_recently_used_layout_is_replaced(exchange):
    layouts = [LayoutEntry(bytes([i])) for i in range(40)]
    for now, layout in enumerate(layouts):
        assert layout in exchange({layout: now})
    assert set(exchange({})) == set(layouts[1 - layout_directory.NUM_SLOTS :])


@pytest.mark.parametrize("damage", [lambda value: value[:-1], lambda value: value[:-1] + b"x"])
def test_a_damaged_slot_is_removed_and_written_again(exchange, store, damage):
    exchange({A: 1})
    store.values = {name: damage(value) for name, value in store.values.items()}
    assert exchange({}) == {}
    exchange({A: 1})
    assert exchange({}) == {A: 1}


def test_only_compatible_layouts_are_read_and_only_recent_incompatible_ones_are_reported():
    recent, old = (
        LayoutEntry(b"d", compat_key=LayoutCompatKey(block_sizes=name))
        for name in ("recent", "old")
    )
    known = LayoutDirectory(KEY, {B: 1, A: 10_000, recent: 9000, old: 1})
    assert known.readable_by(A) == [A, B]
    assert known.incompatible_layouts(A) == [recent.compat_key]


def test_a_slot_that_cannot_be_read_fails_the_exchange(exchange, store, monkeypatch):
    exchange({A: 1})
    monkeypatch.setattr(store, "load", lambda *_: Result.FAILED)
    assert exchange({B: 1}) is None
    assert len(store.values) == 1


def test_the_latest_epoch_survives_many_earlier_epochs_and_the_loss_of_two_copies(exchange, store):
    for epoch in range(1, 20):
        for _ in range(3):
            exchange(layout_directory.epoch_entries(epoch))
    for name in list(store.values)[-2:]:
        del store.values[name]
    assert max(exchange({}).values()) == 19
