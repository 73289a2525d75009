"""Runs fixed seeds in simulated time, so that a failure here can always be replayed."""

import gc
import os
import subprocess
import sys
import time
from collections import Counter

import pytest

from tests.simulation.bugs import BUGS
from tests.simulation.faults import ODDS, OUTSIDE_FAULTS
from tests.simulation.invalidations import STORIES
from tests.simulation.world import run

SEEDS = range(800)
MUST_OCCUR = [
    *(f"fault.{name}" for name in (*ODDS, *OUTSIDE_FAULTS)),
    *(f"tokens_hit.{tier}" for tier in ("memory", "disk", "backend")),
    *(f"tokens_missed.{why}" for why in ("corrupt", "node_down", "node_late", "copy_failed")),
    *(f"saves_dropped.{why}" for why in ("backlog", "cancelled", "pool_full")),
    "loads from another layout",
    "loads across nodes",
    "node.pages_evicted",
    "preempted for blocks",
    "recoveries",
]


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def test_every_load_is_right_every_request_ends_and_nothing_stays_held():
    counts = Counter()
    for seed in SEEDS:
        result = run(seed)
        assert not result.violation, f"replay it: python -m tests.simulation --seeds {seed}"
        counts += result.counts
    assert [name for name in MUST_OCCUR if not counts[name]] == []
    assert counts["loads checked"] > len(SEEDS)


@pytest.mark.parametrize("story", STORIES)
def test_no_page_is_served_once_its_invalidation_has_succeeded(story):
    for seed in range(20 if story == "at random" else 2):
        violation = run(seed, story).violation
        replay = f"python -m tests.simulation --story '{story}' --seeds {seed}"
        assert not violation, f"replay it: {replay}"


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    story, first = BUGS[name].story, BUGS[name].first_seed
    seeds = range(first, first + (40 if story else 5000))
    with BUGS[name].planted():
        results = ((seed, run(seed, story).violation) for seed in seeds)
        caught = (seed for seed, found in results if found and found.kind == BUGS[name].symptom)
        seed = next(caught, None)
    assert seed is not None
    assert run(seed, story).violation is None


def test_a_seed_goes_the_same_way_in_another_process_and_after_other_seeds():
    seeds = range(20, 40)
    command = [sys.executable, "-m", "tests.simulation", "--trace", "--seeds", "20:40"]
    env = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    traces = {seed: list(run(seed).lines()) for seed in reversed(seeds)}
    lines = [line for seed in seeds for line in traces[seed]]
    assert printed.splitlines()[: len(lines)] == lines


@pytest.mark.parametrize(("seeds", "story"), [(range(30), None), (range(1), "at random")])
def test_the_product_uses_no_real_clock_or_randomness_in_a_run(seeds, story):
    """Whatever the product does not take through a constructor could make a seed unrepeatable."""
    real, callers = {time.monotonic, time.time, time.sleep, os.urandom}, set()

    def note_caller(frame, event, function):
        module = frame.f_globals["__name__"] if event == "c_call" and function in real else ""
        if module.startswith("ascend_store"):
            callers.add(f"{module}.{frame.f_code.co_name}")

    sys.setprofile(note_caller)
    try:
        for seed in seeds:
            run(seed, story)
    finally:
        sys.setprofile(None)
    assert not callers
