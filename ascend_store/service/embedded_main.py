"""The entry point of an embedded node. `pool_client/embedded_node.py` starts it.

It reads its settings as JSON from stdin.
"""

import json
import os
import sys
from contextlib import suppress

if __name__ == "__main__":
    launch = json.load(sys.stdin)
    # vLLM kills a slow engine with all its descendants, so fork to leave the engine's process tree.
    if os.fork():
        os._exit(0)
    with suppress(OSError):  # The engine's worker may have been bound to a few cores.
        os.sched_setaffinity(0, range(os.cpu_count() or 1))

    from ascend_store.core.errors import StoreError
    from ascend_store.service.node_process import run
    from ascend_store.settings import load_settings

    # A backend's config may have paths that are relative to the engine's working directory.
    if not launch["settings"]["backend"]:
        os.chdir("/")
    try:
        settings = load_settings(launch["settings"], env={})
        run(settings, embedded=True, num_local_ranks=launch["num_local_ranks"])
    except StoreError as error:
        sys.exit(str(error))
