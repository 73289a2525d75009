"""Run one soak test: the control, the load under faults, and the final checks."""

import threading
import time
from concurrent import futures
from contextlib import ExitStack

from tests.soak import report
from tests.soak.faults import Faults
from tests.soak.load import Load
from tests.soak.oracle import TOLERANCE, Oracle
from tests.soak.site import MODELS, site
from tests.soak.vitals import Watch

_STUCK_S = 300
"""A burst takes a second or two, and no fault lasts a quarter of a minute."""
_SAMPLE_S = 2
_LAST_PART = 0.3
"""Of the run. In it, the first host's client of the backend is left alive."""


class Log:
    def __init__(self):
        self.started = time.monotonic()

    def now(self):
        return "{:02}:{:02}".format(*divmod(int(time.monotonic() - self.started), 60))

    def __call__(self, text):
        print(self.now(), text, flush=True)


def soak(folder, backend, seconds, seed):
    """Run the soak test, and return the problems found at the end. Earlier problems are raised."""
    log, ending = Log(), threading.Event()
    with ExitStack() as stack:
        # These threads outlive the site, since a backend's server dies with the thread that started
        # it.
        threads = stack.enter_context(futures.ThreadPoolExecutor(16))
        made = stack.enter_context(site(folder, backend))
        oracles = {model: Oracle(folder / model) for model in MODELS}
        for seat in made.seats[: len(MODELS)]:
            check_the_oracle(oracles[seat.model], seat, log)
        loads = {model: Load(oracles[model], f"{seed} {model}", log) for model in MODELS}
        faults = Faults(made, seed, log)
        watch = Watch(made, stack.enter_context((folder / "vitals.tsv").open("w")))

        log("the load starts, and the clock anew")
        log.started = time.monotonic()
        lanes = [threads.submit(faults.inflict, lane, ending) for lane in faults.lanes]
        stack.callback(futures.wait, lanes)
        stack.callback(ending.set)
        drivers = [threads.submit(loads[seat.model].drive, seat, ending) for seat in made.seats]
        running = {*lanes, *drivers}
        while running:
            ended, running = futures.wait(running, _SAMPLE_S)
            for future in ended:
                future.result()
            now = time.monotonic()
            for load in loads.values():
                for seat, since in load.busy_since.copy().items():
                    assert now < since + _STUCK_S, f"a request is stuck on {seat.name}"
            faults.spares_first_host = now > log.started + (1 - _LAST_PART) * seconds
            if now < log.started + seconds:
                watch.sample()
            else:
                ending.set()

        for load in loads.values():
            load.judge_the_rest()
        check_that_nothing_is_held(made)
        yield from report.counts(loads)
        yield from report.faults(faults.counts)
        yield from report.trends(watch.trends(), shortest_s=_LAST_PART / 2 * seconds)
        yield from report.tracebacks(folder)


def check_the_oracle(oracle, seat, log):
    errors = oracle.errors_of_wrong_loads(seat.engine)
    log(f"{seat.model}, one block wrong on purpose: off by {', '.join(f'{e:.2g}' for e in errors)}")
    assert min(errors) > TOLERANCE, "the oracle would not notice a wrong load"


def check_that_nothing_is_held(site):
    for seat in site.seats:
        if not seat.was_killed.is_set():
            seat.engine.forget()  # vLLM refuses while any block is in use
    for node in site.nodes:
        node.settled()
