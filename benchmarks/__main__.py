"""usage: python -m benchmarks [NAME...]

By default all are run. The exit status is 1 if a target is missed. docs/performance.md has the
methods. The names are:
"""

import importlib
import os
import sys
import tempfile
from pathlib import Path

from tests.e2e.vllm.engine import ENVIRONMENT

NAMES = ["hit", "remote_hit", "tiers", "copy", "scheduler", "node", "scale", "admin", "eviction"]


def main():
    names = sys.argv[1:] or NAMES
    if set(names) - set(NAMES):
        sys.exit(__doc__ + ", ".join(NAMES))
    os.environ.update(ENVIRONMENT, VLLM_LOGGING_LEVEL="ERROR")
    missed = False
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for row in importlib.import_module(f"benchmarks.{name}").run(Path(folder)):
                print(row, flush=True)
                missed |= not row.met
    sys.exit(missed)


if __name__ == "__main__":
    main()
