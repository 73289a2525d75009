"""The integration with SGLang: a storage backend for HiCache, and a P/D transfer backend.

SGLang schedules its own loads and saves, and calls the storage backend on its own threads:

    HiCacheController -> storage.AscendPoolStorage -> client.BlockingPoolClient -> the node
                                  |
                         host_pools.HostPool (SGLang's host memory, as a `worker.KVCache`)

SGLang gives a backend no information about weights, invalidations or requests. So `scheduler_hooks`
applies the patches that `hooks` lists, and feeds four components:

- `identity` names the weights and builds the namespace.
- `generations` stops new requests from reusing KV that SGLang cached before an invalidation.
- `request_tracker` reports each request's hits and misses to the node.
- `answer_reporter` reports each answer's length and finish reason to the node.

`disagg` is the transfer backend. `launch` and `versions` check the installed SGLang against
`hooks`. This module imports SGLang only on demand, so that an incompatible release gives an error
that names what it lacks, and not an ImportError.
"""

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ascend_store.engines.sglang.storage import AscendPoolStorage

__all__ = ["AscendPoolStorage"]


def __getattr__(name: str) -> object:
    if name != "AscendPoolStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ascend_store.engines.sglang import hooks, launch, versions

    storage_class = launch.storage_class()
    if not launch.has_checked_storage():
        for line in versions.warnings(hooks.OPTIONAL_FOR_STORAGE):
            logging.getLogger(__name__).warning("%s", line)
    return storage_class


def register() -> None:
    """Install the plugin. SGLang calls this in each process, even if the pool is not used."""
    from ascend_store.engines.sglang import launch
    from ascend_store.engines.sglang.disagg import plugin

    launch.register()
    plugin.register()
