"""The vLLM plugin. `AscendPoolConnector` is its only public name."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ascend_store.engines.vllm.connector import AscendPoolConnector

__all__ = ["AscendPoolConnector"]


def register() -> None:
    """Runs in every vLLM process, so it imports nothing of ours and changes nothing else."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector("AscendPoolConnector", __name__, "AscendPoolConnector")


def __getattr__(name: str) -> object:
    if name == "AscendPoolConnector":
        from ascend_store.engines.vllm.connector import AscendPoolConnector

        return AscendPoolConnector
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
