"""Test what the lower tiers report about a page: its age, its lost shards and its removal."""

import ctypes
from math import inf

import pytest

from ascend_store.core.backend import Result
from ascend_store.core.errors import StoreError
from ascend_store.core.pages import PageShape, Tier
from ascend_store.core.reasons import Reason
from ascend_store.core.shard_format import name
from ascend_store.features.miss_analysis.eviction_reasons import REASONS
from ascend_store.node.memory.index import unpack
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.rules import rule_file
from ascend_store.rules.store import invalidation
from ascend_store.settings import load_settings
from ascend_store.storage import page_io
from ascend_store.storage.disk import DiskBackend
from ascend_store.utils import private_files
from tests.support import disks
from tests.support.fakes.backend import InMemory
from tests.support.fakes.lower_tiers import Node
from tests.support.fakes.memory_tier import chain, run

KEYS, SHAPE = chain("a", 3), PageShape((128, 128))
OK, MISSING, PARTIAL, EXPIRED = Result.OK, Result.MISSING, Result.PARTIAL, Result.EXPIRED


@pytest.fixture
def stored():
    """Store three pages of two shards, with the save times 0 (unknown), 100.5 and 200."""
    store, memory = InMemory(), ctypes.create_string_buffer(3 * SHAPE.size_bytes)
    addresses = [ctypes.addressof(memory) + i * SHAPE.size_bytes for i in range(3)]
    page_io.put(store, b"".join(KEYS), SHAPE, addresses, [0, 100.5, 200])
    yield store, lambda since=-inf: page_io.get(store, b"".join(KEYS), SHAPE, addresses, since)


def outcomes(node, keys):
    return [REASONS[code] for code in node.memory.reasons.of(unpack(b"".join(keys)))[0]]


def test_a_value_stores_its_save_time_and_is_removed_if_it_is_expired_or_undated(stored):
    store, get = stored
    assert get() == (bytes([OK] * 3), [0, 100.5, 200])
    assert list(get(since=150)[0]) == [EXPIRED, EXPIRED, OK]
    assert set(store.values) == {name(KEYS[2], shard, b"") for shard in (0, 1)}


def test_the_checksum_covers_the_save_time(stored):
    store, get = stored
    value = store.values[key := name(KEYS[1], 0, b"")]
    store.values[key] = value[:14] + b"\1" + value[15:]
    assert list(get()[0]) == [OK, Result.WRONG_SIZE, OK]


@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.parametrize("page", [0, 1])
def test_a_page_that_lacks_a_shard_is_distinguished_from_an_absent_one(stored, page, shard):
    store, get = stored
    store.remove([name(KEYS[page], shard, b""), name(KEYS[2], 0, b""), name(KEYS[2], 1, b"")])
    expected = bytes([PARTIAL, OK, MISSING] if page == 0 else [OK, PARTIAL, MISSING])
    assert page_io.exists(store, b"".join(KEYS), SHAPE) == get()[0] == expected


def test_a_probe_leaves_no_value_behind_and_names_the_step_that_fails(monkeypatch):
    store, memory = InMemory(), ctypes.create_string_buffer(page_io.PROBE.size_bytes)
    assert page_io.round_trip(store, ctypes.addressof(memory)) == (OK, "")
    monkeypatch.setattr(store, "load", lambda *_: OK)
    assert "returned different bytes" in page_io.round_trip(store, ctypes.addressof(memory))[1]
    assert not store.values


def test_a_page_that_is_fetched_and_written_to_another_tier_keeps_its_age():
    node = Node(tiers=(Tier.DISK, Tier.BACKEND))
    node.backend.add(KEYS)
    node.backend.saved_at = dict(zip(KEYS, [1, 2, 3], strict=True))
    assert node.load(run(KEYS)) is None
    assert node.disk.saved_at == node.backend.saved_at


def test_an_expired_page_removes_the_rest_of_its_chain():
    node, keys = Node(), chain("long", 30)
    node.backend.add(keys)
    node.backend.faults = dict.fromkeys(keys, EXPIRED)
    assert node.load(run(keys)) is Reason.EXPIRED
    assert keys[-1] in node.backend.asked(TierOp.REMOVE)
    assert set(outcomes(node, keys)) == {Reason.EXPIRED}
    node.assert_nothing_left()


def test_a_refused_write_back_is_a_shed_save():
    node = Node()
    node.backend.put_result = Result.FULL
    node.save(KEYS)
    assert set(outcomes(node, KEYS)) == {Reason.SAVE_SHED}
    assert {event.tier for event in node.memory.events.after(0, 99)} == {Tier.MEMORY}
    node.memory.evict(node.memory.present(run(KEYS)))
    assert set(outcomes(node, KEYS)) == {Reason.SAVE_SHED}
    node.backend.put_result = OK
    node.save(KEYS)
    node.memory.evict(node.memory.present(run(KEYS)))
    assert set(outcomes(node, KEYS)) == {Reason.EVICTED}


def test_a_peek_at_the_disk_does_not_refresh_the_eviction_order(tmp_path):
    disk = disks.scanned(DiskBackend(tmp_path, disks.MiB))
    disks.put(disk, ["used-0"]), disks.put(disk, ["peeked-0"])
    for i in range(20):
        disk.exists(["used-0"]), disk.peek(["peeked-0"])
        disks.put(disk, [f"{i}-0"])
    assert disk.peek(["used-0", "peeked-0"]) == [OK, MISSING]
    assert disk.take_evicted()[0] == "peeked-0"
    disk.close()


DAMAGE = [lambda b: b"", lambda b: b[:16], lambda b: b[:-1], lambda b: b[:-1] + b"\xff"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_rule_file_falls_back_to_its_copy_and_two_damaged_files_stop_the_node(
    tmp_path, damage
):
    settings = load_settings({"state_dir": tmp_path / "a", "disk": tmp_path / "d"})
    rules, paths = [invalidation("ns", 7)], [tmp_path / each / "rules.v1" for each in "ad"]
    assert rule_file.load(settings) == []
    for path in paths:
        path.parent.mkdir()
        private_files.replace(path, rule_file.encode(rules))
    assert list((tmp_path / "a").iterdir()) == paths[:1] and paths[0].stat().st_mode & 0o77 == 0
    paths[0].write_bytes(damage(paths[0].read_bytes()))
    assert rule_file.load(settings) == rules
    paths[1].write_bytes(damage(paths[1].read_bytes()))
    with pytest.raises(StoreError, match=r"rules\.v1 is damaged.*delete it"):
        rule_file.load(settings)
