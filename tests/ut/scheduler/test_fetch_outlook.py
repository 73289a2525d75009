"""The scheduler declines a hit for which a lower tier is too busy, or the node has no room."""

import pytest
from msgspec import structs

from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Reason
from tests.support.fakes.scheduler_engine import Engine, prompt

IN_MEMORY, STORED = 256, 992
FETCHED_BYTES = 6656
"""The size of the pages in the backend. Computing their tokens would take 0.736 s."""


def engine_with(**outlook):
    """Return an engine whose prompt is partly in a backend that delivers it in 0.2 s."""
    engine = Engine()
    engine.serve(prompt(1000))
    engine.store._prefill_rate.record(1000, 1.0)
    engine.pool.counts.clear()
    engine.pool.edit = lambda found: structs.replace(
        found,
        prefix=found.prefix[:16] + found.prefix[16:].replace(b"\1", bytes([Tier.BACKEND])),
        speeds={Tier.BACKEND: FETCHED_BYTES / 0.2},
        **outlook,
    )
    return engine


def assert_declined(engine, reason):
    """Check that the request loads only from memory, and saves nothing that the backend has."""
    assert engine.admit(prompt(1000)) == IN_MEMORY
    (load,) = engine.work()
    assert not any(run.tiers for run in load.runs)
    engine.store.on_tokens_scheduled("r", 1000)
    engine.store.request_finished("r", 1000)
    assert not engine.work()
    assert engine.pool.counts[f"tokens_missed.{reason}"] == STORED - IN_MEMORY
    engine.assert_nothing_left()


@pytest.mark.parametrize("reason", [Reason.POOL_FULL, Reason.OVER_QUOTA])
def test_pages_for_which_the_node_has_no_room_are_not_loaded(reason):
    assert_declined(engine_with(max_fetch_bytes=0, no_room_reason=reason), reason)


def test_room_for_one_page_is_enough():
    assert engine_with(max_fetch_bytes=4096).serve(prompt(1000)) == STORED


def test_pages_are_computed_if_other_loads_make_their_tier_slower_than_that():
    queued_bytes = {Tier.BACKEND: [FETCHED_BYTES] * 3}
    assert_declined(engine_with(queued_bytes=queued_bytes), Reason.TIER_BUSY)


@pytest.mark.parametrize(
    "queued_bytes",
    [{Tier.BACKEND: [1 << 40]}, {Tier.BACKEND: [100] * 20}, {Tier.DISK: [FETCHED_BYTES] * 9}],
    ids=["one long load", "short loads", "another tier"],
)
def test_loads_that_delay_a_hit_only_a_little_do_not_cost_it(queued_bytes):
    assert engine_with(queued_bytes=queued_bytes).serve(prompt(1000)) == STORED
