"""Test the store scheduler against a real memory tier. The test controls time and messages."""

import itertools
import random
from math import inf
from types import SimpleNamespace

import pytest
from msgspec import structs

from ascend_store.core.jobs import ABSENT, JobOutcome
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.core.specs import CacheSpec
from ascend_store.features.kv_events.tracker import BlocksStored, KVEventTracker
from ascend_store.node.memory.index import unpack
from ascend_store.protocol.clients import Notifications
from ascend_store.protocol.request_stats import RequestStats
from ascend_store.scheduler.save_plan import SavePolicy
from ascend_store.scheduler.stats_reporter import MAX_BUFFERED_DROPS, MAX_BUFFERED_REQUESTS
from ascend_store.scheduler.store_scheduler import Match
from tests.support.fakes import memory_tier
from tests.support.fakes.scheduler_engine import (
    FULL,
    SCOPE,
    WINDOW,
    Engine,
    blocks_of,
    prompt,
    table,
)


@pytest.fixture
def engine():
    engine = Engine()
    yield engine
    engine.assert_nothing_left()


def test_a_save_references_exactly_the_blocks_it_reads_until_the_last_rank_reports():
    engine = Engine((FULL, WINDOW))
    engine.admit(prompt(300))
    engine.store.on_tokens_scheduled("r", 300)
    engine.store.request_finished("r", 300)
    (job,) = engine.store.take_jobs()
    assert engine.blocks.held == blocks_of(job) == [*range(18), *range(1014, 1018)]
    engine.store.update_from_outcomes([JobOutcome(job.id, Reason.POOL_FULL)])
    assert engine.blocks.held == blocks_of(job)
    engine.store.update_from_outcomes([JobOutcome(job.id, None)])
    assert engine.pool.counts["saves_dropped.pool_full"] == 1
    engine.assert_nothing_left()


def test_only_what_lies_beyond_the_engines_own_hit_is_loaded(engine):
    engine.serve(prompt(12_801))
    assert engine.admit(prompt(12_801), num_local=11_520) == 1280
    (job,) = engine.work()
    assert (blocks_of(job), job.runs[0].num_pages) == (list(range(720, 800)), 10)
    engine.store.request_finished("r", 0)


def test_what_the_pool_has_is_not_saved_again(engine):
    engine.serve(prompt(600))
    engine.admit(prompt(600), num_local=592)
    engine.store.on_tokens_scheduled("r", 600)
    engine.store.request_finished("r", 600)
    assert engine.store.take_jobs() == []


def test_one_step_loads_one_request_and_saves_another_of_the_same_blocks(engine):
    engine.serve(prompt(300))
    engine.admit(prompt(600, request_id="saver"), num_local=288)
    engine.store.on_tokens_scheduled("saver", 600)
    engine.admit(prompt(600, request_id="loader"))
    engine.store.request_finished("saver", 600)
    assert [job.is_load for job in engine.work()] == [False, True]
    engine.store.on_tokens_scheduled("loader", 600)
    engine.store.request_finished("loader", 600)
    engine.work()


def test_a_local_hit_longer_than_the_pools_hit_gives_no_negative_count(engine):
    engine.serve(prompt(200))
    assert engine.admit(prompt(600), num_local=512) == 0
    engine.store.request_preempted("r")
    assert engine.admit(prompt(640, num_prompt_tokens=600), num_local=624) == 0
    engine.store.request_finished("r", 0)
    engine.work()
    assert engine.pool.counts == {"tokens_missed.not_stored": 192 + 80}


def test_an_old_jobs_outcome_does_not_touch_the_resumed_request(engine):
    engine.serve(prompt(200))
    engine.admit(prompt(600), num_local=192)
    engine.store.on_tokens_scheduled("r", 600)
    old = engine.store.take_jobs()
    engine.store.request_preempted("r")
    assert engine.admit(prompt(600)) == 192
    engine.work(old, failure=Reason.NODE_LATE)
    assert (engine.blocks.held, engine.store.jobs.num_loads) == ([], 1)
    engine.work()
    engine.store.request_preempted("r")
    assert engine.store.get_num_new_matched_tokens(prompt(600), 0).num_tokens == 192
    engine.store.request_finished("r", 0)


def test_a_request_whose_load_failed_does_not_load_again(engine):
    engine.serve(prompt(300))
    assert engine.admit(prompt(300)) == 288
    engine.work(failure=Reason.EVICTED)
    assert engine.admit(prompt(300)) == 0
    engine.store.on_tokens_scheduled("r", 300)
    engine.store.request_finished("r", 300)
    assert blocks_of(*engine.work()) == list(range(18))  # whatever the lookup had said
    assert engine.pool.counts["tokens_missed.evicted"] == 288


def test_a_request_that_ends_while_loading_saves_nothing(engine):
    engine.serve(prompt(300))
    engine.admit(prompt(600))
    engine.store.request_finished("r", 600)
    assert [job.is_load for job in engine.work()] == [True]


def test_a_request_waits_for_its_lookup_and_misses_on_a_timeout(engine):
    engine.serve(prompt(300))
    engine.pool.silent = True
    engine.store.on_new_request(prompt(300))
    assert engine.store.get_num_new_matched_tokens(prompt(300), 0) is None
    engine.pool.failure = Reason.NODE_LATE
    assert engine.admit(prompt(300)) == 0
    engine.store.request_finished("r", 0)
    engine.work()
    assert engine.pool.counts["tokens_missed.node_late"] == 288


def test_a_request_that_has_queued_for_long_repeats_its_lookup(engine):
    assert engine.store.get_num_new_matched_tokens(prompt(300, request_id="queued"), 0) == Match(
        0, 0
    )
    engine.serve(prompt(300))
    assert (
        engine.store.get_num_new_matched_tokens(prompt(300, request_id="queued"), 0).num_tokens == 0
    )
    engine.now += 2
    assert (
        engine.store.get_num_new_matched_tokens(prompt(300, request_id="queued"), 0).num_tokens
        == 288
    )
    engine.store.request_finished("queued", 0)


def test_a_hit_truncated_off_a_block_boundary_becomes_a_failed_load(engine):
    engine.serve(prompt(300))
    engine.store.get_num_new_matched_tokens(prompt(300), 0)
    engine.store.update_state_after_alloc("r", 100, table, table, SavePolicy())
    assert engine.work()[0].runs == ()
    engine.store.request_finished("r", 0)


def test_a_hit_that_cannot_be_reserved_is_a_miss(engine):
    engine.serve(prompt(300))
    engine.store.reserve_hits = True
    engine.store.on_new_request(prompt(300))
    memory_tier.store(engine.pool.tier, memory_tier.chain("flood", 256))
    assert engine.serve(prompt(300)) == 0
    assert engine.pool.counts["tokens_missed.evicted"] == 288


def test_a_long_prefill_is_saved_in_few_jobs_whatever_its_chunks(engine):
    engine.admit(prompt(70_000))
    ends = []
    for end in [*range(512, 70_000, 512), 70_000]:
        engine.store.on_tokens_scheduled("r", end)
        ends += [blocks_of(job)[-1] * 16 + 16 for job in engine.work(failure=Reason.POOL_FULL)]
    engine.store.request_finished("r", 0)
    assert ends == [512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 69_984]


def test_saves_wait_for_a_backlog_and_are_shed_at_the_end():
    engine = Engine(num_blocks=32)
    engine.admit(prompt(1200, num_prompt_tokens=1000))
    for end in (256, 512):
        engine.store.on_tokens_scheduled("r", end)
    assert engine.blocks.held == list(range(16))
    engine.work()
    engine.store.on_tokens_scheduled("r", 1000)
    assert engine.blocks.held == list(range(16, 62))
    engine.store.request_finished("r", 1200)
    engine.work()
    assert engine.pool.counts["saves_dropped.backlog"] == 2
    engine.assert_nothing_left()


def test_a_checkpoint_whose_blocks_are_gone_is_counted_and_so_is_its_miss():
    engine = Engine((FULL, WINDOW))
    engine.serve(prompt(300), sources=lambda g, a, b: [ABSENT] * (b - a) if g else table(g, a, b))
    assert engine.serve(prompt(300)) == 0
    assert engine.pool.counts["saves_dropped.blocks_gone"] == 1
    assert engine.pool.counts["tokens_missed.no_checkpoint"] == 256
    assert engine.serve(prompt(300)) == 288


@pytest.mark.parametrize(
    ("saving", "saved"),
    [
        (SavePolicy(True, True), range(37)),
        (SavePolicy(True, False), range(18)),
        (SavePolicy(False, True), range(16, 37)),
        (SavePolicy(False, False), ()),
    ],
)
def test_roles_decide_which_blocks_are_saved(engine, saving, saved):
    engine.admit(prompt(600, num_prompt_tokens=300), saving=saving)
    engine.store.on_tokens_scheduled("r", 600)
    engine.store.request_finished("r", 600)
    assert engine.blocks.held == list(saved)
    engine.work()


def test_request_ids_that_never_repeat_leave_nothing(engine):
    for i in range(2000):
        request = prompt(150, text=i % 700, request_id=str(i))
        if i % 3:
            engine.serve(request)
        else:
            engine.store.on_new_request(request)
            engine.store.request_finished(request.id, 0)
    assert engine.pool.counts["tokens_hit"] == 0 < engine.pool.tier.counts["pages_evicted"]


def far_engine(bytes_per_s, tokens_per_s=1000):
    """Return an engine that has computed 1,000 tokens, all but 256 of them only in the backend."""
    engine = Engine()
    engine.admit(prompt(1000))
    engine.store.on_tokens_scheduled("r", 1000)
    engine.now += 1000 / tokens_per_s
    engine.store.on_tokens_scheduled("r", 1001)
    engine.store.request_finished("r", 1000)
    engine.work()
    engine.pool.counts.clear()
    engine.pool.edit = lambda found: structs.replace(
        found,
        prefix=found.prefix[:16] + found.prefix[16:].replace(b"\1", bytes([Tier.BACKEND])),
        speeds={Tier.BACKEND: bytes_per_s},
    )
    return engine


@pytest.mark.parametrize(("bytes_per_s", "num_hit"), [(inf, 992), (10_000, 992), (8000, 256)])
def test_a_load_is_chosen_only_if_it_is_faster_than_prefill(bytes_per_s, num_hit):
    # The choice is between fetching 6,656 bytes and 0.736 s of prefill.
    engine = far_engine(bytes_per_s)
    assert engine.serve(prompt(1000)) == num_hit
    assert engine.pool.counts["tokens_missed.too_slow"] == 992 - num_hit
    assert engine.pool.counts["tokens_missed.not_stored"] == 0
    engine.assert_nothing_left()


def test_a_tier_that_is_too_slow_is_probed_and_its_pages_are_saved_to_a_faster_tier():
    engine = far_engine(10)
    for name in "ab":
        engine.admit(prompt(1000, request_id=name))
    (page,) = engine.pool.prefetched
    assert page.tiers == bytes([Tier.BACKEND])
    engine.work()
    engine.store.on_tokens_scheduled("a", 1000)
    assert [blocks_of(job) for job in engine.work()] == [list(range(16, 62))]


def test_a_load_from_a_lower_tier_names_its_tiers_and_has_a_limit():
    engine = far_engine(inf, tokens_per_s=100)
    engine.admit(prompt(1000))
    (job,) = engine.work()
    assert [list(run.tiers) for run in job.runs] == [[1, 1, 3, 3, 3, 3, 3], [3]]
    assert job.timeout_s == pytest.approx(2 * 9.92)


def test_a_failed_tier_query_is_reported_as_an_outage_and_not_as_absent_pages(engine):
    engine.pool.edit = lambda found: structs.replace(found, error=Reason.BACKEND_DOWN)
    engine.serve(prompt(300))
    assert engine.pool.counts == {"tokens_missed.backend_down": 288}
    assert engine.serve(prompt(300)) == 288


def test_request_stats_give_hits_by_tier_and_then_misses_in_order(engine):
    engine.serve(prompt(600))
    tiers = b"\1" * 16 + b"\2" * 16 + b"\3" * 30

    def edit(presence):
        prefix = bytes(
            is_there * tier for is_there, tier in zip(presence.prefix, tiers, strict=True)
        )
        return structs.replace(presence, prefix=prefix, speeds={Tier.DISK: inf, Tier.BACKEND: inf})

    engine.pool.edit = edit
    engine.serve(prompt(1000, request_id="x" * 5000), num_local=48)
    hits = ((Tier.MEMORY, 256 - 48), (Tier.DISK, 256), (Tier.BACKEND, 80))
    assert engine.pool.request_stats[1:] == [
        RequestStats("x" * 256, 1000, 48, hits, ((Reason.NOT_STORED, 400),))
    ]
    assert engine.pool.lookups[-1].request_id == "x" * 256
    assert (engine.pool.counts["tokens_hit"], engine.pool.counts["tokens_hit.disk"]) == (544, 256)


def test_a_busy_engine_reports_request_stats_before_it_sends_the_response(engine):
    engine.serve(prompt(300))
    engine.admit(prompt(300, "b", "long"), saving=SavePolicy(False, False))
    engine.admit(prompt(400, request_id="failed"))
    engine.work(failure=Reason.CORRUPT)
    engine.admit(prompt(400, request_id="failed"))
    engine.store.bypass("bypassed", 100, 16)
    assert len(engine.pool.request_stats) == 1
    engine.store.request_finished("bypassed", 100)
    assert [
        (visit.request_id, visit.hits, visit.misses) for visit in engine.pool.request_stats[2:]
    ] == [
        ("failed", (), ((Reason.CORRUPT, 288), (Reason.NOT_STORED, 96))),
        ("bypassed", (), ((Reason.BYPASSED, 80),)),
    ]
    for name in ("long", "failed"):
        engine.store.request_finished(name, 0)


def test_unsent_stats_stay_bounded_and_their_counts_stay_complete(engine):
    engine.pool.deaf = True
    for i in range(300):
        engine.admit(prompt(129, i, str(i)))
        engine.store.on_tokens_scheduled(str(i), 129)
        engine.store.request_finished(str(i), 129)
        (job,) = engine.work(failure=Reason.NODE_DOWN)
    engine.pool.deaf = False
    engine.store.on_idle()
    assert (len(engine.pool.request_stats), len(engine.pool.dropped_saves)) == (
        MAX_BUFFERED_REQUESTS,
        MAX_BUFFERED_DROPS,
    )
    assert engine.pool.dropped_saves[-1] == (Reason.NODE_DOWN, job.runs[0].keys)
    assert engine.pool.counts["saves_dropped.node_down"] == 300


def test_after_an_invalidation_a_request_repeats_its_lookup_and_later_ones_look_up_once(engine):
    engine.serve(prompt(300))
    engine.admit(prompt(300, "b", "running"))
    engine.store.on_new_request(prompt(300, request_id="queued"))
    assert (
        engine.store.get_num_new_matched_tokens(prompt(300, request_id="queued"), 0).num_tokens
        == 288
    )
    engine.pool.edit, engine.pool.lookups = (
        lambda presence: structs.replace(presence, epoch=7),
        [],
    )
    assert engine.admit(prompt(300), saving=SavePolicy(False, False)) == 0
    assert engine.serve(prompt(300, request_id="queued")) == 0
    assert engine.serve(prompt(300, request_id="later")) == 288
    assert [question.owner.epoch for question in engine.pool.lookups] == [0, 7, 7, 7]
    engine.store.on_tokens_scheduled("running", 300)
    for name in ("running", "r"):
        engine.store.request_finished(name, 300)
    assert (engine.work(), engine.pool.counts["saves_dropped.invalidated"]) == ([], 1)


def test_the_switch_reaches_running_requests_and_outlasts_the_node(engine):
    engine.serve(prompt(300))
    engine.pool.edit = lambda presence: structs.replace(presence, mode=Mode.SAVE_ONLY)
    assert (engine.serve(prompt(400)), engine.pool.tier.num_pages) == (0, 5)
    engine.admit(prompt(300, "b", "running"))
    engine.pool.notifications, engine.now = Notifications((SCOPE.namespace.id, 0, Mode.OFF)), 0.5
    engine.work()
    engine.pool.failure = Reason.NODE_DOWN
    assert engine.serve(prompt(300, "c")) == 0
    engine.store.on_tokens_scheduled("running", 300)
    engine.store.request_finished("running", 300)
    assert (engine.work(), engine.pool.tier.num_pages) == ([], 5)
    assert engine.pool.counts["tokens_missed.switched_off"] == 384 + 288 + 288

    engine.pool.failure, engine.pool.edit = None, lambda presence: presence
    engine.admit(prompt(300, "b"))
    engine.store.on_tokens_scheduled("r", 300)
    engine.store.request_finished("r", 300)
    (job,) = engine.work()
    assert engine.pool.dropped_saves[0] == (
        Reason.SWITCHED_OFF,
        b"".join(run.keys for run in job.runs),
    )
    assert engine.pool.counts["saves_dropped.switched_off"] == 2


class Announcing(Engine):
    def __init__(self, max_pages=1000):
        self.index, ticks = set(), itertools.count()

        def clock():
            return next(ticks) / 1e6

        self.events = KVEventTracker(CacheSpec((FULL,), 16), Tier.DISK, clock, max_pages)
        super().__init__(plugins=[self.events])
        self.store._clock = clock

    def prompt(self, num_tokens, text="a"):
        plain = prompt(num_tokens, text)
        return plain._replace(event_source=SimpleNamespace(block_hashes=plain.hashes))

    def lose(self, keys):
        self.pool.notifications = Notifications(removed=keys)
        self.store.poll_node()

    def announced(self):
        for change in self.events.take_changes():
            if isinstance(change, BlocksStored):
                new = {change.source.block_hashes[i] for i in change.blocks}
                assert not new & self.index
                self.index |= new
            else:
                for name in change.hashes:
                    self.index.remove(name)
        return self.index


def test_a_block_is_announced_while_any_page_has_it():
    engine, choose = Announcing(), random.Random(0)
    saved = {}  # each page's blocks, by key
    for _ in range(150):
        request = engine.prompt(choose.randrange(20, 600), choose.choice("ab"))
        engine.admit(request)
        engine.work()
        engine.store.on_tokens_scheduled("r", request.num_tokens)
        engine.store.request_finished("r", request.num_tokens)
        failure = choose.choice([None, None, Reason.POOL_FULL])
        for job in engine.work(failure=failure):
            for run in () if failure else job.runs:
                size = len(run.block_ids[0]) // run.num_pages
                for i in range(run.num_pages):
                    blocks = run.block_ids[0][i * size : (i + 1) * size]
                    saved[run.keys[16 * i : 16 * i + 16]] = [request.hashes[b] for b in blocks]
        for key in choose.sample(sorted(saved), len(saved) // 4):
            del saved[key]
            engine.pool.tier.evict(engine.pool.tier.find(unpack(key)))
            engine.lose(key)
        assert engine.announced() == {block for blocks in saved.values() for block in blocks}


@pytest.mark.parametrize("everything", [False, True])
def test_a_page_evicted_before_its_save_is_reported_done_is_not_announced(everything):
    engine = Announcing()
    request = engine.prompt(257)
    engine.admit(request)
    engine.store.on_tokens_scheduled("r", 257)
    (job,) = engine.store.take_jobs()
    engine.lose(None if everything else job.runs[0].keys[:16])
    engine.work([job])
    assert engine.announced() == set(() if everything else request.hashes[8:])


def test_the_kv_event_tracker_withdraws_blocks_that_it_cannot_track():
    engine = Announcing(max_pages=3)
    first, second = engine.prompt(257), engine.prompt(257, "b")
    engine.serve(first), engine.serve(second)
    assert engine.announced() == {*first.hashes[8:], *second.hashes}
    engine.pool.edit = lambda presence: structs.replace(
        presence, prefix=bytes(16)
    )  # removed without an event
    engine.serve(second, saving=SavePolicy(False, False))
    assert engine.announced() == {*first.hashes[8:]}
