"""Measures what a load costs when the pool has its pages but cannot deliver them.

Real nodes serve the public `Store`, with the default `transfer_timeout`. Each prompt has 4 pages.

- **No room.** The prompt is on disk, and another tenant's reserve fills the memory. Its load is
  timed against the load of a prompt that was never stored.
- **A slow link.** 8 clients load a prompt each at the same moment, from a backend that sleeps for
  0.36 s a page under one lock. That is done on a node that has not measured the link yet, and then
  again. The slowest refusal is given in units of the time for one page.
"""

from functools import partial

from benchmarks.measure import Row, medians
from tests.support.backends.unruly_backend import install
from tests.support.nodes import Nodes
from tests.support.slow_tiers import (
    load,
    load_together,
    open_store,
    put_behind_a_reserve,
    put_behind_a_slow_link,
)

NUM_CLIENTS, PAGE_S = 8, 0.36
NEVER_STORED = 99


def no_room(folder):
    def miss_s(store, number):
        outcome = load(store, number)
        assert not outcome.num_tokens
        return outcome.seconds

    with Nodes(folder / "reserved") as nodes:
        put_behind_a_reserve(nodes, folder / "disk")
        with open_store(nodes) as store:
            times = medians(
                20, no_room=partial(miss_s, store, 0), absent=partial(miss_s, store, NEVER_STORED)
            )
    yield Row("Hit with no room in memory", times["no_room"] / times["absent"], "x a miss", 2)


def slow_link(folder):
    (store := folder / "store").mkdir()
    with Nodes(folder / "linked") as nodes:
        put_behind_a_slow_link(nodes, store, 2 * NUM_CLIENTS, PAGE_S, install(folder))
        # Two pages must arrive before the node knows that the link is slow.
        for first, link, max_pages in ((0, "Unmeasured", 2.5), (NUM_CLIENTS, "Measured", 0.5)):
            outcomes = load_together(nodes, range(first, first + NUM_CLIENTS))
            refusals_s = [outcome.seconds for outcome in outcomes if not outcome.num_tokens]
            name = f"{link} slow link, {NUM_CLIENTS} loads"
            yield Row(f"{name}: finished", NUM_CLIENTS - len(refusals_s), "loads", at_least=4)
            slowest = max(refusals_s, default=0) / PAGE_S
            yield Row(f"{name}: slowest refusal", slowest, "x a page", max_pages)


def run(folder):
    yield from no_room(folder)
    yield from slow_link(folder)
