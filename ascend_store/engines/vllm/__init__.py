"""The vLLM integration: `AscendPoolConnector`, which also answers to vllm-ascend's names.

`connector.py` implements vLLM's connector interface, and passes each call to `scheduler.py` in the
engine core, or to `worker.py` on each rank. They exchange `metadata.py` on vLLM's own channels.

- `identity/` decides the namespace, and follows changes of weights, LoRA adapters and media.
- `kv_layout/` translates vLLM's cache groups and tensors into the pool's specs and shards.
- `invalidation/` applies an operator's invalidation to the engine's own caches.
- `hooks/` observes what vLLM does not report to a connector. `patches.py` lists every patch.
- `features/` has P/D transfer, hints and KV events, behind `feature_interface.py`.
- `versions/` has all that differs between vLLM's releases, and `ascend/` what vllm-ascend needs.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

from ascend_store.core.errors import UnsupportedError
from ascend_store.engines.vllm.names import NAME, OLD_NAMES

if TYPE_CHECKING:
    from ascend_store.engines.vllm.connector import AscendPoolConnector

__all__ = ["AscendPoolConnector"]


def register() -> None:
    """Runs in every vLLM process, so it imports little of ours and changes nothing else."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from ascend_store.engines.vllm.command_line import warn_if_replaced

    with suppress(ValueError):  # it is there already
        KVConnectorFactory.register_connector(NAME, __name__, NAME)
    warn_if_replaced()


def __getattr__(name: str) -> object:
    if name == "LayerwisePoolConnector":
        raise UnsupportedError(
            "LayerwisePoolConnector is not provided. To hand requests from prefill to decode "
            'through the pool, name AscendPoolConnector, with "handover": true'
        )
    if name == NAME or name in OLD_NAMES:
        from ascend_store.engines.vllm.versions import check_hooks, check_installed

        check_installed()  # first, or an unfit vLLM would show as an ImportError
        from ascend_store.engines.vllm.connector import AscendPoolConnector
        from ascend_store.engines.vllm.identity.media import watch_front_end

        check_hooks(AscendPoolConnector)
        register()  # VLLM_PLUGINS may have left the plugin out
        watch_front_end()
        AscendPoolConnector.on_lookup()
        return AscendPoolConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
