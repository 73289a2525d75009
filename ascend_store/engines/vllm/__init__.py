"""The vLLM integration: `AscendPoolConnector`, also available under vllm-ascend's names.

`connector.py` implements vLLM's connector interface, and passes each call to `scheduler.py` in the
engine core, or to `worker.py` on each rank. They exchange `metadata.py` on vLLM's own channels.
`blocks.py` reads vLLM's block tables, and `shared_loads.py` lets a burst of requests share a load.

- `identity/` decides the namespace, and follows changes of weights, LoRA adapters and media.
- `kv_layout/` translates vLLM's cache groups and tensors into the pool's specs and shards.
- `invalidation/` applies an operator's invalidation to the engine's own caches.
- `hooks/` observes what vLLM does not report to a connector. `patches.py` lists every patch.
- `features/` has P/D transfer, hints and KV events, behind `feature_interface.py`.
- `versions/` has the differences between vLLM's releases, and explains how to add a release.
- `ascend/` has the settings, hooks and tensor layouts of vllm-ascend.

At start-up, `options.py` reads the settings, and `config_checks.py` refuses unsupported engines.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

from ascend_store.core.errors import UnsupportedError
from ascend_store.engines.vllm.names import NAME, OLD_NAMES

if TYPE_CHECKING:
    from ascend_store.engines.vllm.connector import AscendPoolConnector

__all__ = ["AscendPoolConnector"]


def register() -> None:
    """Register the connector with vLLM. This is the entry point of the vLLM plugin.

    It runs in every vLLM process, even without the connector, so it imports little and patches
    nothing.
    """
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from ascend_store.engines.vllm.command_line import warn_if_replaced

    with suppress(ValueError):  # already registered
        KVConnectorFactory.register_connector(NAME, __name__, NAME)
    warn_if_replaced()


def __getattr__(name: str) -> object:
    """Import the connector class on first use, after checking that the installed vLLM fits."""
    if name == "LayerwisePoolConnector":
        raise UnsupportedError(
            "LayerwisePoolConnector is not provided. For P/D transfer through the pool, "
            'use AscendPoolConnector with "handover": true'
        )
    if name == NAME or name in OLD_NAMES:
        from ascend_store.engines.vllm.versions import check_hooks, check_installed

        check_installed()  # first, or an incompatible vLLM would raise a bare ImportError
        from ascend_store.engines.vllm.connector import AscendPoolConnector
        from ascend_store.engines.vllm.identity.media import watch_front_end

        check_hooks(AscendPoolConnector)
        register()  # VLLM_PLUGINS may have left the plugin out
        watch_front_end()
        AscendPoolConnector.on_class_lookup()
        return AscendPoolConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
