"""Run real vLLM under load, while nodes, the backend and engines are killed, stopped and cut off.

The run fails on a wrong output, a failed or stuck request, a leak, a traceback in a log, or if
something that it is meant to cover has never happened. The seed fixes the prompts and each lane's
faults, but not how they interleave.
"""

import argparse
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from tests.support import home


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=["mooncake", "redis"], default="mooncake")
    given = parser.parse_args()
    if socket.if_nameindex() != [(1, "lo")]:
        parser.error("it makes its own network: run it through `make soak`")
    os.environ["OMP_NUM_THREADS"] = "1"
    home.use_temporary_folders()
    from tests.soak.run import soak  # torch reads the environment when it is imported.

    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"The logs are in {folder}, which stays if the run fails.", flush=True)
    if problems := list(soak(folder, given.backend, 60 * given.minutes, given.seed)):
        sys.exit("\n".join(["", "FAILED", *problems]))
    shutil.rmtree(folder)
    print("\nPassed.")


if __name__ == "__main__":
    main()
