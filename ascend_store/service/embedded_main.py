"""The embedded node, as `pool.embedded` launches it."""

import json
import os
import sys
from contextlib import suppress

if __name__ == "__main__":
    given = json.load(sys.stdin)
    # vLLM kills a slow engine with all its descendants, so become an orphan.
    if os.fork():
        os._exit(0)
    with suppress(OSError):  # an engine's worker may be pinned to a few cores
        os.sched_setaffinity(0, range(os.cpu_count() or 1))

    from ascend_store.core.errors import StoreError
    from ascend_store.service.node_process import run
    from ascend_store.settings import load_settings

    if not given["settings"]["backend"]:  # whose files may be named from where the engine is
        os.chdir("/")
    try:
        run(load_settings(given["settings"], env={}), True, given["num_local_ranks"])
    except StoreError as error:
        sys.exit(str(error))
