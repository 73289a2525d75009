"""The vLLM plugin: `AscendPoolConnector`, which also answers to vllm-ascend's names."""

from contextlib import suppress
from typing import TYPE_CHECKING

from ascend_store.core.errors import UnsupportedError

if TYPE_CHECKING:
    from ascend_store.engines.vllm.connector import AscendPoolConnector

__all__ = ["AscendPoolConnector"]

NAME = "AscendPoolConnector"
OLD_NAMES = ("AscendStoreConnector", "MooncakeConnectorStoreV1")
"""Found through `kv_connector_module_path`. To register them would make vllm-ascend's plugin raise.

They name the same class: a MultiConnector finds a child's stats by its class's name in the
registry, and under these it would find vllm-ascend's.
"""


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
