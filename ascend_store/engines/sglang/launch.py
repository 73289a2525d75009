"""Checks in SGLang's launcher process that the installed SGLang is compatible with ascend_store.

The check runs there so that an incompatible server fails at once. SGLang creates the storage and
transfer backends only after the weights have loaded, which can take many minutes.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ascend_store.engines.installed import missing, unfit_overrides
from ascend_store.engines.patching import Call
from ascend_store.engines.sglang import hooks, versions
from ascend_store.engines.sglang.disagg import plugin
from ascend_store.engines.sglang.identity import namespace_fields

logger = logging.getLogger(__name__)

_is_registered = False


def register() -> None:
    """Extend SGLang's check of its server arguments, so that it also checks that SGLang has the
    APIs that the integration needs.
    """
    global _is_registered
    if not hooks.LAUNCH_CHECK.fits:
        logger.warning("%s", versions.disabled_message(hooks.LAUNCH_CHECK))
        return
    hooks.register_hook(hooks.CHECK_SERVER_ARGS, _check_server_args)
    _is_registered = True


def storage_class() -> type:
    """Return the storage backend's class. Raise `UnsupportedError` if SGLang is incompatible."""
    # Check before importing, or an incompatible SGLang would fail with an ImportError.
    versions.refuse(missing(hooks.STORAGE, hooks.PACKAGE), "the pool")
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

    from ascend_store.engines.sglang.storage import AscendPoolStorage

    versions.refuse(unfit_overrides(AscendPoolStorage, HiCacheStorage), "the pool")
    return AscendPoolStorage


def has_checked_storage() -> bool:
    """Return whether SGLang's launcher has already checked the storage backend's requirements and
    logged their warnings, so that a scheduler need not repeat them.
    """
    return _is_registered and _selects_pool_storage(namespace_fields.arguments())


def _check_server_args(original: Call, server_args: Any, *args: object, **kwargs: object) -> Any:
    result = original(server_args, *args, **kwargs)
    options, lines = server_args.resolved_dict(), []
    if _selects_pool_storage(options):
        storage_class()
        lines += versions.warnings(hooks.OPTIONAL_FOR_STORAGE)
    if options["disaggregation_transfer_backend"] == plugin.NAME:
        plugin.backend_classes()
        lines += versions.warnings(hooks.OPTIONAL_FOR_TRANSFER)
    for line in dict.fromkeys(lines):
        logger.warning("%s", line)
    return result


def _selects_pool_storage(options: Mapping[str, Any]) -> bool:
    """Return whether these server arguments choose the pool as the storage backend."""
    if options["hicache_storage_backend"] != "dynamic":
        return False
    config = str(options["hicache_storage_backend_extra_config"])
    if config.startswith("@"):  # The name of a JSON, TOML or YAML file.
        config = Path(config[1:]).read_text()
    return "ascend_store.engines.sglang" in config
