"""Test the memory tier over a fake disk and backend, with the test ordering every event."""

import random
from collections import Counter
from math import inf

import pytest

from ascend_store.core.backend import Result
from ascend_store.core.pages import PageShape, Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.memory.memory_tier import ClientLeases
from ascend_store.node.tiers.child_messages import TierOp, TierState
from ascend_store.node.tiers.segment_owner import SegmentOwner
from ascend_store.protocol import wire
from ascend_store.protocol.wire import FatalError
from ascend_store.storage.throughput import ThroughputEstimator
from tests.support.fakes.lower_tiers import FakeStore, Node
from tests.support.fakes.memory_tier import PAGE, chain, present, run, write

KEYS = chain("a", 12)
BOTH = (Tier.DISK, Tier.BACKEND)


@pytest.fixture
def node():
    node = Node()
    yield node
    node.backend.stalled, node.backend.connects, node.backend.dies = set(), True, True
    node.assert_nothing_left()


def test_a_lookup_names_the_nearest_tier_of_each_page():
    node = Node(tiers=BOTH)
    node.save(KEYS[:2])
    node.disk.add(KEYS[:4])
    node.backend.add(KEYS[:6] + KEYS[7:8])
    found = node.find(KEYS)
    assert list(found.prefix) == [1, 1, 2, 2, 3, 3, 0, 3, 0, 0, 0, 0]
    assert (found.error, set(found.speeds)) == (None, set(BOTH))
    assert node.load(run(KEYS[:6], tiers=found.prefix[:6])) is None
    assert (node.disk.asked(TierOp.GET), node.backend.asked(TierOp.GET)) == (KEYS[2:4], KEYS[4:6])
    assert {(key, 0) for key in KEYS[:6]} <= node.disk.shards
    node.assert_nothing_left()


def test_a_lookup_that_the_memory_answers_waits_for_nothing(node):
    node.save(KEYS)
    (found,) = node.lookup(KEYS)
    assert (found.prefix, found.speeds) == (b"\1" * 12, {})


def test_short_pages_and_the_last_checkpoint_are_found_with_few_backend_queries(node):
    keys, states = chain("long", 4000), chain("state", 4000)
    node.backend.add([*keys[7:3000:8], keys[3002], states[100], states[2500], states[3500]])
    found = node.find(keys, 8, states)
    assert (found.prefix.rfind(3), found.checkpoints.rfind(3)) == (3002, 2500)
    assert len(node.backend.asked(TierOp.EXISTS)) < 1100
    assert node.find(keys, 8, states, has_prefix=False).checkpoints.rfind(3) == 3500


def test_a_short_page_in_memory_is_found_behind_pages_that_are_not(node):
    node.backend.add([KEYS[3], KEYS[7]])
    node.save(KEYS[9:10])
    node.backend.shards.remove((KEYS[9], 0))
    assert list(node.find(KEYS, 4).prefix) == [0, 0, 0, 3, 0, 0, 0, 3, 0, 1, 0, 0]


def test_a_page_that_lacks_a_shard_in_the_backend_is_absent(node):
    node.backend.add(KEYS[:2], shards=(0, 1))
    node.backend.add(KEYS[2:3], shards=(0,))
    assert node.find(KEYS[:3], num_shards=2).prefix == b"\3\3\0"


def test_ranks_on_two_nodes_assemble_a_page_through_the_backend(node):
    other = Node(stores={Tier.BACKEND: node.backend})
    left, right = PageShape((PAGE, 0)), PageShape((0, PAGE))
    assert node.save(KEYS, shape=left) is None
    assert not any(node.find(KEYS, num_shards=2, spans_nodes=True).prefix)
    assert other.save(KEYS, shard=1, shape=right) is None
    assert all(node.find(KEYS, num_shards=2, spans_nodes=True).prefix)
    # No memory is allocated for the other node's shards.
    assert node.memory.used_bytes == 12 * PAGE
    assert node.load(run(KEYS)._replace(shape=left)) is None
    assert not node.backend.asked(TierOp.GET)
    # A partial page is not a hit in memory.
    assert node.find(KEYS, num_shards=2).prefix == b"\3" * 12
    assert node.load(run(KEYS, num_shards=2)) is None


def test_ranks_on_two_nodes_get_an_error_that_names_the_missing_backend():
    node = Node(tiers=[Tier.DISK])
    assert node.save(KEYS, shape=PageShape((PAGE, 0))) is Reason.NO_BACKEND
    assert node.find(KEYS, num_shards=2, spans_nodes=True).error is Reason.NO_BACKEND
    assert node.memory.used_bytes == 0


def test_many_readers_of_one_page_fetch_it_once(node):
    node.backend.add(KEYS)
    readers = [ClientLeases() for _ in range(8)]
    answers = [node.read(run([*KEYS, KEYS[0]]), reader, every_page=True) for reader in readers]
    node.settle()
    assert len({grant.offsets for (grant,) in answers}) == 1
    assert len(answers[0][0].offsets) == 13 * 8
    assert node.backend.asked(TierOp.GET) == KEYS
    for reader in readers:
        node.tiers.disconnect(reader)


def test_later_pages_are_fetched_while_the_first_are_copied(node):
    node.backend.add(KEYS)
    answers = node.read(run(KEYS))
    node.settle()
    assert 0 < len(answers[0].offsets) < 12 * 8
    assert present(node.memory, KEYS) == "1" * 12
    node.tiers.leases.end(node.client_leases, answers[0].id)


def test_a_chain_larger_than_the_memory_passes_through_it(node):
    keys = chain("long", 500)
    assert node.save(keys) is None
    assert len(node.backend.shards) == 500
    assert node.load(run(keys)) is None
    assert len(set(node.backend.asked(TierOp.GET))) == len(node.backend.asked(TierOp.GET))


def test_reservations_that_do_not_fit_together_are_granted_in_turn(node):
    chains = [chain(i, 20) for i in range(10)]
    for keys in chains:
        node.backend.add(keys)
    for answers in [node.read(run(keys), every_page=True) for keys in chains]:
        node.settle(2)
        assert len(answers[0].offsets) == 20 * 8
        node.tiers.leases.end(node.client_leases, answers[0].id)
        node.settle()
    (grant,) = node.read(run(chain("huge", 33)), every_page=True)
    assert grant.error is Reason.NOT_HELD


def test_a_reservation_of_small_pages_is_limited_by_their_size_in_bytes(node):
    node.backend.add(keys := chain("small", 65))
    (grant,) = node.read(run(keys, size=PAGE // 16), every_page=True)
    assert grant.error is Reason.NOT_HELD


def test_a_page_whose_parent_is_only_in_a_lower_tier_is_saved_into_a_full_memory(node):
    node.save(chain("flood", 64))
    assert node.save(KEYS[1:], parent=KEYS[0]) is None


def test_a_page_that_is_evicted_after_the_lookup_is_a_counted_miss(node):
    node.backend.add(KEYS)
    tiers = node.find(KEYS).prefix
    node.backend.shards.remove((KEYS[9], 0))
    assert node.load(run(KEYS, tiers=tiers)) is Reason.EVICTED


def test_a_page_for_which_no_memory_is_free_is_refused_at_the_deadline(node):
    readers = [ClientLeases(), ClientLeases()]
    for i, reader in enumerate(readers):
        node.save(chain(i, 32))
        node.read(run(chain(i, 32)), reader)
    node.backend.add(KEYS)
    answers = node.read(run(KEYS))
    node.settle(2.9)
    assert not answers
    node.settle(0.2)
    assert answers[0].error is Reason.POOL_FULL
    answers = node.read(run(KEYS[:1]))
    for reader in readers:
        node.tiers.disconnect(reader)
    node.settle()
    assert answers[0].offsets
    node.tiers.leases.end(node.client_leases, answers[0].id)


def test_a_page_that_is_corrupt_on_disk_comes_from_the_backend():
    node = Node(tiers=BOTH)
    node.disk.add(KEYS)
    node.backend.add(KEYS[:6])
    node.disk.faults = dict.fromkeys([KEYS[3], KEYS[8]], Result.WRONG_SIZE)
    assert node.load(run(KEYS[:6])) is None
    assert node.load(run(KEYS)) is Reason.CORRUPT
    assert node.tiers.counts["pages_corrupt.disk"] == 2
    node.assert_nothing_left()


@pytest.mark.parametrize("result", [Result.FAILED, Result.WRONG_SIZE])
def test_the_buffer_of_a_failed_get_is_not_reused_while_its_child_process_lives(node, result):
    node.backend.add(KEYS)
    node.backend.faults[KEYS[0]], node.backend.dies = result, False
    (first,) = node.backend.children
    answers = node.read(run(KEYS[:1]))
    (spoilt,) = first.calls[-1].offsets
    node.settle()
    assert answers[0].error
    for seconds in (0, 1):  # before and after the successor has taken over
        node.settle(seconds)
        keys = [KEYS[0], *chain(seconds, 200)]
        assert node.save(keys) is None
        rows = node.memory.present(run(keys))
        assert spoilt not in node.memory.offsets(rows[rows > 0])
        assert node.memory.num_pages == 63
    assert (first.is_killed, node.tiers.counts["outages.backend"]) == (True, 0)
    node.backend.dies = True
    node.settle()
    node.save(chain("more", 64))
    assert node.memory.num_pages == 64


def test_only_the_first_lookups_wait_for_an_unresponsive_backend(node):
    node.save(KEYS[:2])
    node.backend.stalled, node.backend.connects = set(TierOp), False
    answers = node.lookup(KEYS)
    node.settle(0.3)
    assert not answers
    node.settle(0.2)
    assert (answers[0].error, sum(answers[0].prefix)) == (Reason.BACKEND_LATE, 2)
    assert node.lookup(KEYS)[0].error is Reason.BACKEND_LATE
    for _ in range(50):
        node.settle(2)
        assert node.lookup(KEYS)[0].error is Reason.BACKEND_DOWN
        assert node.read(run(KEYS[2:]))[0].error is Reason.BACKEND_DOWN
    assert len(node.backend.children) < 10
    assert node.save(KEYS) is None

    node.backend.stalled, node.backend.connects = set(), True
    node.settle(5)
    node.settle(5)
    assert node.find(chain("b", 2)).error is None
    assert len(node.backend.shards) == 12  # what was saved meanwhile
    assert node.tiers.counts["outages.backend"] == 1


def test_a_stalled_disk_costs_its_own_hits_and_not_the_backends():
    node = Node(tiers=BOTH)
    node.disk.add(KEYS)
    node.backend.add(KEYS)
    node.disk.stalled, node.disk.dies = {TierOp.GET, TierOp.PUT}, False
    answers = node.read(run(KEYS, tiers=node.find(KEYS).prefix))
    node.settle(2.1)
    assert answers[0].offsets
    node.tiers.leases.end(node.client_leases, answers[0].id)
    node.settle(60)
    assert len(node.disk.children) == 1  # The first child is stuck in the kernel.
    assert node.load(run(KEYS)) is None
    assert node.save(chain("b", 100)) is None


def test_an_outage_is_detected_without_any_request(node):
    node.backend.stalled = {TierOp.EXISTS}
    node.backend.connects = False
    for _ in range(3):
        node.settle(1.1)
    assert node.tiers.tier_clients[0].status()["state"] == "down"


def test_a_page_saved_again_in_another_layout_is_written_back_only_in_the_new_one(node):
    first, second = PageShape((PAGE // 2,) * 2, b"first"), PageShape((PAGE,), b"second")
    node.backend.connects = False
    child = node.backend.children[0]
    child.on_message(child, FatalError(error="gone"))
    for shard in (0, 1):
        node.save(KEYS[:1], shard=shard, shape=first)
    node.memory.evict(node.memory.present(run(KEYS[:1])))
    node.save(KEYS[:1], shape=second)
    node.backend.connects = True
    node.settle(5)
    assert node.backend.shards == {(KEYS[0], 0)}
    assert node.backend.asked(TierOp.PUT) == KEYS[:1]


def test_a_child_that_dies_fails_its_calls_as_an_outage(node):
    node.backend.add(KEYS)
    found, granted = node.lookup(KEYS), node.read(run(KEYS))
    (child,) = node.backend.children
    child.on_message(child, FatalError(error="its process has ended"))
    node.tiers.advance()
    assert found[0].error is granted[0].error is Reason.BACKEND_DOWN


def test_pages_whose_write_back_meets_an_outage_are_retried_when_it_ends(node):
    node.backend.stalled = {TierOp.PUT}
    node.save(KEYS)
    node.settle(2.5)
    node.backend.stalled = set()
    node.settle(1)
    assert node.tiers.counts == node.memory.counts + Counter(
        {"outages.backend": 1, "pages_written.backend": 12, "bytes_written.backend": 12 * PAGE}
    )


@pytest.mark.parametrize(
    ("result", "name", "num_puts", "cause"),
    [(Result.FULL, "refused", 1, "no room for a page of"), (Result.FAILED, "failed", 3, "fail")],
)
def test_a_tier_that_stores_nothing_logs_the_reason_once(
    node, caplog, result, name, num_puts, cause
):
    node.backend.put_result = result
    node.save(KEYS[:6])
    node.save(KEYS[6:])
    (back,), counts = node.tiers.write_backs, node.tiers.counts
    assert (counts[f"pages_{name}.backend"], counts["pages_shed.backend"]) == (12, 0)
    assert len(node.backend.asked(TierOp.PUT)) == 12 * num_puts
    assert cause in back.error and caplog.text.count(back.error) == 1
    node.backend.put_result = Result.OK
    node.save(chain("b", 1))
    assert not back.error


def test_a_segment_is_contributed_only_if_memory_is_free_and_counts_once_it_is_mounted(node):
    store, free = FakeStore(), [99]
    lender = SegmentOwner(
        node.tiers.tier_clients[0], store.spawn, 100, lambda: free[0], lambda: node.now
    )
    lender.tick()
    assert not store.children and "more than is free" in lender.error
    free[0], node.now = 100, node.now + 5
    lender.tick()
    (child,) = store.children
    assert lender.lent_bytes == 0
    child.on_message(child, TierState(figures={"lent_bytes": 100}))
    assert (lender.lent_bytes, lender.error) == (100, "")
    child.on_message(child, FatalError(error="cannot mount"))
    assert (lender.lent_bytes, lender.error) == (0, "cannot mount")


def test_a_page_in_use_is_refreshed_in_the_backend_and_written_again_if_it_was_lost(node):
    node.save(KEYS)
    node.backend.log.clear()
    node.find(KEYS)
    assert not node.backend.asked(TierOp.EXISTS)
    node.backend.shards.remove((KEYS[1], 0))
    node.settle(31)
    node.find(KEYS[:4])
    assert (node.backend.asked(TierOp.EXISTS), node.backend.asked(TierOp.PUT)) == (
        KEYS[:4],
        KEYS[1:2],
    )


def test_what_a_slow_backend_cannot_take_is_bounded_shed_and_counted(node):
    node.backend.stalled = {TierOp.PUT}
    node.save(KEYS)
    node.settle(1.5)
    for i in range(50):
        (grant,) = node.ask(write(chain(i, 10)))  # The grant arrives at once.
        node.tiers.leases.end(node.client_leases, grant.id, commit=True)
        node.settle()
        assert node.tiers.write_backs[0].backlog_bytes <= 128 * PAGE
        assert node.memory._index.refcount.sum() <= 16
    node.backend.stalled = set()
    node.settle()
    counts = node.tiers.counts
    assert counts["pages_written.backend"] + counts["pages_shed.backend"] == 512
    assert counts["pages_written.backend"] == 64


def test_a_lease_that_ends_before_its_grant_is_cancelled(node):
    node.backend.add(KEYS)
    answers = node.read(run(KEYS), every_page=True)
    with pytest.raises(wire.ProtocolError, match="second lease"):
        node.tiers.load(
            node.client_leases, wire.ReadLeaseRequest(id=1, runs=[run(KEYS)]), answers.append
        )
    node.tiers.leases.end(node.client_leases, 1)
    assert [grant.error for grant in answers] == [Reason.CANCELLED]


@pytest.mark.parametrize("seed", range(8))
def test_every_request_gets_exactly_one_reply_whatever_happens(seed):
    chance, node = random.Random(seed), Node(32, BOTH)
    chains = [chain(i, chance.randint(1, 40)) for i in range(12)]
    all_leases, asked, leases = [ClientLeases() for _ in range(3)], [], []
    for _ in range(400):
        keys, client_leases = chance.choice(chains), chance.choice(all_leases)
        store = chance.choice([node.disk, node.backend])
        match chance.randrange(12):
            case 0:
                asked.append(node.lookup(keys))
            case 1 | 2:
                leases.append(
                    (client_leases, node.read(run(keys), client_leases, chance.random() < 0.3))
                )
            case 3 | 4:
                request = write(keys[chance.randrange(len(keys)) :], chance.choice([b"", keys[0]]))
                request.wait_s = 1.0
                leases.append((client_leases, node.ask(request, client_leases)))
            case 5:
                store.faults = {chance.choice(keys): chance.choice(list(Result)[1:])}
                store.stalled = set(chance.sample(list(TierOp), chance.choice([0, 0, 0, 1, 3])))
            case 6:
                node.now += chance.choice([0.1, 1, 3])
            case 7 | 8:
                for owner, answers in chance.sample(leases, len(leases) // 2):
                    if answers:
                        node.tiers.leases.end(owner, answers[0].id, chance.random() < 0.8)
            case _:
                store.work()
        node.tiers.advance()
    for store in node.stores.values():
        store.stalled = set()
    for _ in range(40):
        node.settle(1)
        for owner, answers in leases:
            if answers:
                node.tiers.leases.end(owner, answers[0].id)
    assert {len(answers) for answers in [*asked, *(answers for _, answers in leases)]} == {1}
    node.assert_nothing_left()


def test_the_throughput_estimate_handles_concurrent_calls_and_ignores_one_outlier():
    speed, now = ThroughputEstimator(), 0.0

    def calls(count, seconds):
        nonlocal now
        marks = [speed.begin(now) for _ in range(count)]
        now += seconds
        for mark in marks:
            speed.end(now, mark, 1000)
        return speed.bytes_per_s

    assert calls(1, 0.1) == inf
    assert calls(4, 0.1) == pytest.approx(40_000)
    assert calls(1, 10) == pytest.approx(40_000)
    assert calls(4, 40) == pytest.approx(100)
    assert calls(1, 0.001) == pytest.approx(1e6)
