"""python -m tests.simulation --seeds 0:1000"""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter
from contextlib import nullcontext

from tests.simulation.bugs import BUGS
from tests.simulation.invalidations import STORIES
from tests.simulation.world import run

_PROGRESS_SEEDS = 500
_MAX_FAILURES = 20


def seeds(text):
    first, _, stop = text.partition(":")
    if not (chosen := range(int(first), int(stop or int(first) + 1))) or chosen.start < 0:
        raise ValueError
    return chosen


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seeds", type=seeds, required=True, help="A:B, which leaves out B; or A")
    parser.add_argument("--trace", action="store_true", help="print every event and message")
    parser.add_argument("--plant", choices=BUGS, help="run with this bug in the product")
    parser.add_argument("--story", choices=STORIES, help="run this story of an invalidation")
    args = parser.parse_args()
    gc.freeze()  # or each collection would look at all of torch
    counts, failed, started = Counter(), [], time.process_time()
    with BUGS[args.plant].planted() if args.plant else nullcontext():
        for seed in args.seeds:
            result = run(seed, args.story)
            counts += result.counts
            if args.trace or (result.violation and len(args.seeds) == 1):
                print(*result.lines(), sep="\n")
            if result.violation:
                if result.violation.__cause__:
                    traceback.print_exception(result.violation.__cause__, file=sys.stdout)
                print(f"seed {seed} fails: {result.violation}", flush=True)
                failed.append(seed)
                if len(failed) == _MAX_FAILURES:
                    break
            if not (seed + 1) % _PROGRESS_SEEDS:
                print(f"ran {args.seeds.start}:{seed + 1}, and {len(failed)} failed", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:14,} {name}")
    seconds = time.process_time() - started
    print(f"{len(failed)} of {seed + 1 - args.seeds.start} seeds failed, in {seconds:.1f} s of CPU")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
