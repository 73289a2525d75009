"""SGLang: `AscendPoolStorage` for its hierarchical cache, and a plugin."""

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ascend_store.engines.sglang.storage import AscendPoolStorage

__all__ = ["AscendPoolStorage"]


def __getattr__(name: str) -> object:
    if name != "AscendPoolStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ascend_store.engines.sglang import hooks, launch, versions

    storage_class = versions.storage_class()
    if not launch.has_checked_storage():
        for line in versions.warnings(hooks.OPTIONAL_FOR_STORAGE):
            logging.getLogger(__name__).warning("%s", line)
    return storage_class


def register() -> None:
    """SGLang calls this in each of its processes, whether or not the server uses the pool."""
    from ascend_store.engines.sglang import launch
    from ascend_store.engines.sglang.disagg import plugin

    launch.register()
    plugin.register()
