"""usage: python -m benchmarks.planning [--blocks N] [--policy NAME] TRACE...

A real node's estimates against the simulator, and their share of the node's CPU time.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from ascend_store.features.capacity import trace_file
from ascend_store.features.capacity.replay import ReplayRequest
from ascend_store.features.capacity.simulation import Simulation
from ascend_store.features.eviction_policies import EVICTIONS
from ascend_store.utils.allocator import GRAIN
from benchmarks.measure import Row
from tests.support.nodes import Nodes
from tests.support.traces.estimates import play_to, rates

# Runs the node with a clock around every call of `WorkloadSampler`, whose status then gives the
# totals. One reading of the clock falls inside each call, so that much is taken off.
_TIMED = """
import sys
from time import thread_time
from ascend_store.cli.main import main
from ascend_store.features.capacity.workload_sampler import WorkloadSampler

spent = [0.0]

def timed(method):
    def call(*args):
        first, second = thread_time(), thread_time()
        result = method(*args)
        spent[0] += thread_time() - 2 * second + first
        return result
    return call

for name in ("looked_up", "saving", "reported", "status"):
    setattr(WorkloadSampler, name, timed(getattr(WorkloadSampler, name)))
status = WorkloadSampler.status
WorkloadSampler.status = lambda self: status(self) | {"cpu_s": [spent[0], thread_time()]}
del sys.argv[1 : sys.argv.index("serve")]
main()
"""


def run(path, num_blocks, policy):
    entries = trace_file.read(path)
    name = f"{Path(path).name.partition('.')[0]}, {policy}"
    requests = [ReplayRequest(each.timestamp, each.input_length, each.hash_ids) for each in entries]
    with (
        tempfile.TemporaryDirectory() as folder,
        Nodes(Path(folder, "node"), [sys.executable, "-c", _TIMED]) as nodes,
    ):
        nodes.serve(str(num_blocks * GRAIN), eviction=policy)
        before = nodes.status()["cpu_s"]
        tally, status = play_to(nodes, requests)
    ours, whole = (
        after - at_first for after, at_first in zip(status["cpu_s"], before, strict=True)
    )
    yield Row(f"{name}: the estimates' time", 1e6 * ours / len(requests), "µs a request")
    yield Row(f"{name}: their share of the node's CPU", 100 * ours / whole, "%", at_most=2)

    simulation = Simulation(entries)
    for factor, rate in rates(status).items():
        size, started = int(factor * num_blocks), time.process_time()
        if factor == 1:
            truth, what = tally.hit_ratio, "the node itself"
        elif factor:
            truth, what = simulation.hit_ratio(policy, size * GRAIN, lambda: None), f"{size} blocks"
        else:
            truth, what = simulation.ceiling(), "no limit"
        text = f"{name}: {what}, {rate:.1%} against {truth:.1%}"
        yield Row(text, 100 * abs(rate - truth), "points", at_most=2)
        if factor == 2:
            yield Row(f"{name}: one simulation", time.process_time() - started, "s", at_most=30)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("traces", nargs="+")
    parser.add_argument("--blocks", type=int, default=5000)
    parser.add_argument("--policy", choices=EVICTIONS)
    given = parser.parse_args()
    missed = False
    for path in given.traces:
        for policy in [given.policy] if given.policy else EVICTIONS:
            for row in run(path, given.blocks, policy):
                print(row, flush=True)
                missed |= not row.met
    sys.exit(missed)


if __name__ == "__main__":
    main()
