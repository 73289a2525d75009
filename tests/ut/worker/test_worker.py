import threading
from contextlib import closing

import pytest
import torch

from ascend_store.core.jobs import Job, PageCopy
from ascend_store.core.layouts import LayerPart, RankLayout
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.worker.kv_cache import KVCache
from ascend_store.worker.worker import Worker
from tests.support.backends.unruly_backend import install
from tests.support.fakes.memory_tier import chain
from tests.support.nodes import eventually

BLOCK_BYTES = (64 << 10) - HEADER_BYTES


def job(is_load, block_ids, job_id=1, block_bytes=BLOCK_BYTES, name="a"):
    """Return a job for two pipeline stages, of which the second has no layer."""
    keys = b"".join(chain(name, len(block_ids)))
    ranks = [RankLayout(({"a": LayerPart("", block_bytes)},)), RankLayout(({},), stage=1)]
    cut = ShardMap(CacheSpec((Group(Kind.FULL, 128),), 128), ranks).plan((1,))
    return Job(job_id, "r", is_load, (PageCopy(keys, b"", (list(block_ids),), cut),))


class Rank:
    def __init__(self, pool, rank=0, layers=1):
        self.tensor = torch.randint(0, 256, (32, BLOCK_BYTES), dtype=torch.uint8)
        self.cache = KVCache([{"a": self.tensor} if layers else {}], [32], 1)
        self.worker = Worker(pool, rank)

    def run(self, job):
        self.worker.submit([job], self.cache)
        return self.outcome()

    def outcome(self):
        self.worker.wait_for_all()
        ((_, failure),) = self.worker.take_ended()
        assert self.worker.take_ended() == []
        return failure


@pytest.fixture
def pool(nodes):
    nodes.serve(memory="1MiB")  # sixteen pages, so that a job takes several leases
    with closing(NodeTransferClient(nodes.settings())) as pool:
        yield pool
        eventually(lambda: nodes.status()["leased_bytes"] == 0)


def test_a_job_larger_than_one_lease_is_copied_under_several_leases(pool):
    writer, reader = Rank(pool), Rank(pool)
    untouched = reader.tensor[14:].clone()
    assert writer.run(job(False, range(31, 17, -1))) is None
    assert reader.run(job(True, range(14))) is None
    assert torch.equal(reader.tensor[:14], writer.tensor[18:].flip(0))
    assert torch.equal(reader.tensor[14:], untouched)


def test_a_save_with_nothing_to_write_still_completes(pool, nodes):
    first, empty = Rank(pool), Rank(pool, rank=1, layers=0)
    save = job(False, [3, 4])
    assert [rank.run(save) for rank in (first, empty, first, empty)] == [None] * 4
    assert nodes.status()["pages"] == 2


def test_each_failure_is_reported_with_its_reason(pool):
    rank = Rank(pool)
    assert rank.run(job(True, [0])) == Reason.EVICTED
    assert rank.run(job(False, range(20))) == Reason.POOL_FULL
    assert rank.run(Job(1, "r", True, ())) == Reason.CANCELLED


@pytest.mark.parametrize(
    "bad", [job(False, [32]), job(False, [-2]), job(False, [0], block_bytes=64)]
)
def test_a_job_that_does_not_fit_the_cache_copies_nothing(pool, nodes, bad):
    assert Rank(pool).run(bad) == Reason.COPY_FAILED
    assert nodes.status()["pages"] == 0


def test_a_copy_waits_for_the_work_that_the_device_had_queued(pool):
    writer, reader, computed = Rank(pool), Rank(pool), threading.Event()
    writer.cache.device.mark = lambda: computed.wait
    writer.worker.submit([job(False, [0])], writer.cache)
    writer.worker.wait_for_all(0.05)
    writer.tensor[0] = 7
    computed.set()
    assert writer.outcome() is None
    assert reader.run(job(True, [0])) is None
    assert (reader.tensor[0] == 7).all()


def test_a_save_cancelled_in_mid_copy_is_not_committed(pool, nodes):
    rank = Rank(pool)

    def save(*args, save=rank.cache.device.save):
        rank.worker.saves_cancelled_through = 1
        save(*args)

    rank.cache.device.save = save
    assert rank.run(job(False, [0])) == Reason.CANCELLED
    assert nodes.status()["pages"] == 0
    assert rank.run(job(False, [0], job_id=2)) is None


@pytest.mark.parametrize("tiers", [b"", bytes([Tier.DISK])], ids=["memory", "lower tier"])
def test_a_short_load_overtakes_a_long_one_and_similar_loads_keep_their_order(pool, tiers):
    rank, opened = Rank(pool), threading.Event()
    assert rank.run(job(False, range(8))) is None
    rank.cache.device.load = lambda plan, ids, addresses: ids[0] >= 16 or opened.wait()
    for number, block_ids in enumerate([range(8), range(16, 22), [31]], 2):
        (run,) = (load := job(True, block_ids, number)).runs
        run = run._replace(tiers=tiers * run.num_pages)
        rank.worker.submit([load._replace(runs=(run,))], rank.cache)
    rank.worker.wait_for_a_load(5)
    first_ended = [ended.id for ended, _ in rank.worker.take_ended()]
    opened.set()
    rank.worker.close()
    assert first_ended == [4]
    assert [failure for _, failure in rank.worker.take_ended()] == [None, None]


def test_a_busy_tier_refuses_a_load_with_a_deadline_and_lets_a_transfer_queue(nodes, tmp_path):
    nodes.serve(env=install(tmp_path), backend=f"unruly://{tmp_path}")
    with closing(NodeTransferClient(nodes.settings())) as pool:
        assert not any(Rank(pool).run(job(False, range(32), name=name)) for name in "ab")
    nodes.settled()
    nodes.restart()
    nodes.settled()
    (link := tmp_path / "link").write_text("0.4")
    with (
        closing(NodeTransferClient(nodes.settings())) as pool,
        closing(NodeTransferClient(nodes.settings(transfer_timeout=0.9))) as impatient,
    ):
        first, transfer, load = Rank(pool), Rank(impatient), job(True, range(32), name="b")
        first.worker.submit([job(True, range(32))], first.cache)
        eventually(lambda: nodes.status()["backend"]["get_bytes_per_s"])
        assert Rank(pool).run(load._replace(timeout_s=10)) is Reason.TIER_BUSY
        transfer.worker.submit([load._replace(queue_s=60)], transfer.cache)
        transfer.worker.wait_for_all(1.2)
        link.unlink()
        assert first.outcome() is transfer.outcome() is None
