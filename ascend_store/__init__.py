"""A KV-cache pool for LLM serving. docs/guides/engines/python.md lists the public names."""

from typing import TYPE_CHECKING

from ascend_store.core.errors import SettingsError, StoreError, UnsupportedError
from ascend_store.core.specs import Group, Kind

if TYPE_CHECKING:
    from ascend_store.api import Store
    from ascend_store.client import Client

__all__ = ["Client", "Group", "Kind", "SettingsError", "Store", "StoreError", "UnsupportedError"]


def __getattr__(name: str) -> object:
    if name == "Store":  # needs torch, which the node and the command line do without
        from ascend_store.api import Store

        return Store
    if name == "Client":  # needs gRPC, which engines do without
        from ascend_store.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
