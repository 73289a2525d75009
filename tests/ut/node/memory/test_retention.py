"""Test the table of pins, keeps and holds: expiry, limits, and which pages are retained."""

import random

import pytest

from ascend_store.core.pages import KEY_BYTES
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.retention import rows_of
from ascend_store.node.memory.retention_set import Retention, RetentionLimits, RetentionSet
from tests.support.fakes.memory_tier import PAGE, ObservedMemory, chain, store


def new_set(**limits):
    return RetentionSet(RetentionLimits(**limits), lambda *_, **__: None)


def finish(table):
    while table.has_more:
        table.advance()
    table.check_integrity()


def test_an_entry_expires_once_at_its_latest_deadline():
    entries = new_set()
    for name in ("renewed", "replaced", "released", "put twice", "put twice"):
        entries.put(Retention(id=name, expires_at=10))
    entries.renew(entries.get("renewed"), 20)
    entries.renew(entries.get("renewed"), 5)
    entries.put(Retention(id="replaced", expires_at=30))
    entries.release(entries.get("released"))
    expired = [[entry.id for entry in entries.expired(now)] for now in (9, 10, 20, 30)]
    assert expired == [[], ["put twice"], ["renewed"], ["replaced"]]


def test_entries_that_are_released_early_do_not_pile_up_in_the_heap():
    entries = new_set()
    entries.put(lasting := Retention(id="lasting", expires_at=5))
    for number in range(1000):
        entries.put(entry := Retention(id=str(number), expires_at=10))
        entries.release(entry)
    assert len(entries._expiries) < 100 and entries.expired(10) == [lasting]


def test_a_tenant_has_only_its_share_of_each_limit():
    entries = new_set(max_entries=4, max_keys=8, tenant_share=0.5)
    entries.put(Retention(id="1", keys=bytes(3 * KEY_BYTES), tenant="a"))
    assert entries.has_room(more_entries=1, more_keys=1, tenant="a")
    assert not entries.has_room(more_entries=2, more_keys=0, tenant="a")
    assert not entries.has_room(more_entries=1, more_keys=2, tenant="a")
    entries.put(Retention(id="2", keys=bytes(4 * KEY_BYTES), tenant="b"))
    assert not entries.has_room(more_entries=1, more_keys=2, tenant="c")


def test_a_new_hold_does_not_wait_for_lazy_releases():
    memory, kept, held = ObservedMemory(64 * PAGE), chain("kept", 20), chain("held", 2)
    table = memory.retention
    store(memory, kept + held)
    for key in kept:
        table.keeps.put(Retention(id=key.hex(), keys=key))
    for keep in table.keeps:
        table.keeps.release(keep, lazily=True)
    table.holds.put(Retention(id="hold", keys=b"".join(held)))
    assert memory.retained_bytes == 22 * PAGE
    finish(table)
    assert memory.retained_bytes == 2 * PAGE


def test_a_kept_page_that_is_dropped_no_longer_counts_as_room_for_pins():
    memory, keys = ObservedMemory(16 * PAGE), chain("kept", 4)
    table, room = memory.retention, memory.room_for_pins("")
    store(memory, keys)
    table.keeps.put(Retention(id="keep", keys=b"".join(keys)))
    for row in rows_of(memory.store, b"".join(keys)).tolist():
        memory.store.drop(row, Reason.EXPIRED)
    store(memory, keys[:1])
    finish(table)
    assert (table.displaceable_bytes.total(), table.pin_bytes) == (PAGE, 0)
    assert memory.room_for_pins("") == room


@pytest.mark.parametrize("seed", range(5))
def test_any_order_of_changes_leaves_the_table_consistent(seed):
    rng, memory, keys = random.Random(seed), ObservedMemory(16 * PAGE), chain("pages", 16)
    table = memory.retention
    store(memory, keys)
    for _ in range(300):
        entries, name = rng.choice([table.pins, table.keeps, table.holds]), rng.choice("abc")
        if (entry := entries.get(name)) and rng.random() < 0.7:
            entries.release(entry, lazily=rng.random() < 0.5)
        else:
            entries.put(Retention(id=name, keys=b"".join(rng.sample(keys, 4))))
        if rng.random() < 0.3:
            finish(table)
        table.check_integrity()
        assert memory.retained_bytes <= 8 * PAGE
