"""Of a burst of loads, those that a tier can deliver finish, and the others are refused at once."""

import pytest

from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from ascend_store.node.tiers.child_messages import TierOp
from ascend_store.protocol import wire
from tests.support.fakes.memory_tier import PAGE, chain, run
from tests.support.fakes.slow_link import STEP_S, WAIT_S, SlowLink

PAGE_S = 0.36
LOADED, BUSY = "loaded", Reason.TIER_BUSY


@pytest.fixture(params=[True, False], ids=["shared link", "serial link"])
def cold_link(request):
    return SlowLink(PAGE_S, is_shared=request.param)


@pytest.fixture
def link():
    link = SlowLink(PAGE_S)
    link.measure()
    return link


def outcomes(loads):
    return [load.outcome for load in loads]


def burst(link, count, **options):
    return [link.load(link.stored(f"{options} {i}"), **options) for i in range(count)]


@pytest.mark.parametrize("count", [4, 8, 32])
def test_the_loads_that_fit_finish_and_the_others_are_refused_at_once(link, count):
    loads = burst(link, count)
    link.finish()
    assert outcomes(loads) == ([LOADED] * 5 + [BUSY] * count)[:count]
    assert all(load.took_s < 2 * STEP_S for load in loads[5:])
    assert len(link.node.backend.asked(TierOp.GET)) == 4 + 4 * min(count, 5)


def test_a_tier_of_unknown_speed_refuses_the_excess_as_soon_as_it_is_measured(cold_link):
    loads = burst(cold_link, 8)
    cold_link.finish()
    assert outcomes(loads) == [LOADED] * 5 + [BUSY] * 3
    assert all(load.took_s < 2.1 * PAGE_S for load in loads[5:])


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_fast_tier_admits_a_whole_burst(is_shared):
    link = SlowLink(STEP_S, is_shared)
    loads = burst(link, 40)
    link.finish()
    assert set(outcomes(loads)) == {LOADED}


def test_loads_with_deadlines_are_admitted_only_while_all_can_meet_them(link):
    loads = burst(link, 8, timeout_s=4.0)
    link.finish()
    assert outcomes(loads) == [LOADED] * 2 + [BUSY] * 6


def test_a_load_without_a_deadline_does_not_make_an_admitted_one_miss_its_own(link):
    urgent = link.load(link.stored("urgent", 8), timeout_s=4.5)
    long, short = link.load(link.stored("long", 8)), link.load(link.stored("short", 1))
    link.finish()
    assert outcomes([urgent, long, short]) == [LOADED, BUSY, LOADED]


def test_a_load_that_is_bound_to_be_late_keeps_no_other_out(link):
    loads = [link.load(link.stored("late", 20), timeout_s=3.0), *burst(link, 1)]
    link.finish()
    assert outcomes(loads) == ["abandoned", LOADED]


def test_the_ranks_of_an_engine_count_once_and_share_their_outcome(cold_link):
    prompts = [cold_link.stored(i) for i in range(8)]
    ranks = [[cold_link.load(keys) for keys in prompts] for _ in range(4)]
    cold_link.finish()
    assert [outcomes(loads) for loads in ranks] == [[LOADED] * 5 + [BUSY] * 3] * 4


def test_a_full_tier_admits_a_load_whose_pages_it_is_fetching_anyway(link):
    keys = link.stored("shared", 6)
    first, others = link.load(keys), burst(link, 4)
    same, shorter, longer = (
        link.load(each) for each in (keys, keys[:3], keys + link.stored("own", 2))
    )
    link.finish()
    assert outcomes([first, *others, same, shorter, longer]) == [LOADED] * 7 + [BUSY]


def test_the_pages_of_a_client_that_has_gone_count_toward_the_load_that_shared_them(link):
    keys = link.stored("shared", 8)
    gone, heir, _ = link.load(keys), link.load(keys), burst(link, 4)
    link.node.tiers.disconnect(gone.client)
    link.loads.remove(gone)
    late = link.load(link.stored("late"))
    link.finish()
    assert outcomes([heir, late]) == [LOADED, BUSY]


def test_a_stream_of_newcomers_costs_no_admitted_load_its_last_short_page(link):
    loads = [link.load(link.stored(i), then=link.stored(f"short {i}", 1)) for i in range(5)]
    for i in range(900):
        link.run(STEP_S)
        link.loads.insert(0, link.load(link.stored(f"new {i}", 1)))
        del link.loads[-1]
    link.finish()
    assert outcomes(loads) == [LOADED] * 5


@pytest.mark.parametrize(("page_s", "num_loaded"), [(0.45, 5), (0.55, 3), (0.7, 1)])
def test_not_all_loads_fail_when_a_tier_slows_down(link, page_s, num_loaded):
    loads = [link.load(link.stored(i, 12)) for i in range(5)]
    link.run(2)
    link.page_s = page_s
    link.finish()
    assert outcomes(loads).count(LOADED) >= num_loaded


def test_a_stopped_worker_loses_its_place(link):
    for load in burst(link, 5, timeout_s=100):
        link.loads.remove(load)
    link.run(8)
    loads = burst(link, 5)
    link.run(8)
    assert outcomes(loads) == [LOADED] * 5


def test_a_busy_backend_keeps_no_load_from_the_disk_or_the_memory():
    link = SlowLink(PAGE_S, tiers=(Tier.DISK, Tier.BACKEND))
    link.measure()
    link.node.disk.add(on_disk := chain("on disk", 4))
    burst(link, 8)
    loads = [
        link.load_runs([run(on_disk, tiers=bytes([Tier.DISK]) * 4)]),
        link.load_runs([run(chain("measured", 4))]),
    ]
    link.finish()
    assert outcomes(loads) == [LOADED] * 2 and all(load.took_s < PAGE_S for load in loads)


def test_transfers_queue_for_a_busy_tier_and_are_not_overtaken(cold_link):
    loads = burst(cold_link, 4)
    transfers = burst(cold_link, 8, queue_s=30.0)
    cold_link.run(7.5)
    late = cold_link.load(cold_link.stored("late"))
    cold_link.finish()
    assert outcomes([*loads, *transfers, late]) == [LOADED] * 12 + [BUSY]


def test_a_transfer_queues_no_longer_than_it_asked_to(link):
    for i in range(5):
        link.load(link.stored(i, 8))
    (transfer,) = burst(link, 1, queue_s=3.0)
    link.finish()
    assert transfer.outcome is BUSY and transfer.took_s == pytest.approx(5.4, abs=0.05)


def test_a_reservation_is_refused_at_once_by_a_full_tier(link):
    burst(link, 5)
    request = wire.ReadLeaseRequest(runs=[run(link.stored("new"))], every_page=True, wait_s=WAIT_S)
    (grant,) = link.node.ask(request)
    assert grant.error is BUSY


def test_a_long_reservation_takes_turns_with_the_other_loads(link):
    request = wire.ReadLeaseRequest(
        runs=[run(link.stored("long", 20))], every_page=True, wait_s=WAIT_S
    )
    answers, loads = link.node.ask(request), burst(link, 2)
    link.run(28 * PAGE_S + 0.1)
    assert outcomes(loads) == [LOADED] * 2 and [grant.error for grant in answers] == [None]


def test_a_lookup_reports_the_bytes_that_other_loads_have_yet_to_get(link):
    keys = link.stored("shared", 6)
    link.load(keys)
    link.load(link.stored("other", 3))
    link.run(PAGE_S + STEP_S)
    assert link.node.find(link.stored("new")).queued_bytes == {Tier.BACKEND: [5 * PAGE, 3 * PAGE]}
    assert link.node.find(keys).queued_bytes == {Tier.BACKEND: [3 * PAGE]}
    link.finish()
    assert not link.node.find(link.stored("new")).queued_bytes
