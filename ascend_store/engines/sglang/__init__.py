"""SGLang: `AscendPoolStorage` for its hierarchical cache, and a plugin."""

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ascend_store.engines.sglang.storage import AscendPoolStorage

__all__ = ["AscendPoolStorage"]


def __getattr__(name: str) -> object:
    if name != "AscendPoolStorage":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ascend_store.engines.sglang import host, versions

    # First, or an unfit SGLang would show as an ImportError.
    for warning in versions.check_installed(host.NEEDS):
        logging.getLogger(__name__).warning("%s", warning)
    from ascend_store.engines.sglang.storage import AscendPoolStorage

    return AscendPoolStorage


def register() -> None:
    """Runs in every SGLang process, whether or not it uses the pool."""
    from ascend_store.engines.sglang.transfer import plugin

    plugin.register()
