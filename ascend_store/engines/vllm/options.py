"""Reads the connector's options from vLLM's `kv_transfer_config`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ascend_store.backend.driver import open_driver
from ascend_store.core.errors import SettingsError
from ascend_store.engines.vllm.ascend import config_keys
from ascend_store.engines.vllm.names import OLD_NAMES
from ascend_store.pool_client import embedded_node
from ascend_store.scheduler.save_plan import SavePolicy
from ascend_store.settings import Settings, load_settings
from ascend_store.storage.tier_config import direct_driver

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig


class ConnectorOptions(NamedTuple):
    """The pool's settings, and what the engine loads and saves given its `kv_role`."""

    settings: Settings
    loads: bool
    """Whether the engine loads KV from the pool."""
    saving: SavePolicy
    notes: list[str]
    """A warning for each setting that was given but has no effect."""


def read_options(
    transfer: "KVTransferConfig", env: Mapping[str, str] = os.environ
) -> ConnectorOptions:
    """Return the settings, and what the engine's role loads and saves under them."""
    has_old_name, is_consumer = (
        transfer.kv_connector in OLD_NAMES,
        transfer.kv_role == "kv_consumer",
    )
    given, notes = config_keys.translate(transfer.kv_connector_extra_config, transfer.kv_role)
    defaults: dict[str, object] = {"enable_lookup": True, "save_decode_cache": not is_consumer}
    if has_old_name:
        defaults = {"enable_lookup": not is_consumer, "backend": "mooncake"}
        notes += config_keys.variable_notes(env)
    settings = load_settings(given, env, defaults)
    if settings.handover and transfer.kv_role != "kv_producer":
        defaults |= {"enable_lookup": True, "save_decode_cache": True}
        settings = load_settings(given, env, defaults)
    if settings.handover and transfer.kv_role != "kv_producer" and not settings.enable_lookup:
        raise SettingsError(f"setting 'handover' needs enable_lookup on a {transfer.kv_role}")
    config_keys.check_backend(settings.backend)
    saves_output = bool(settings.save_decode_cache)
    # Under an old name or with P/D transfer, a consumer that saves its output also saves the part
    # of the prompt that the pool lacks.
    saves_missing_prompt = (has_old_name or settings.handover) and saves_output
    saving = SavePolicy(not is_consumer or saves_missing_prompt, saves_output)
    return ConnectorOptions(settings, bool(settings.enable_lookup), saving, notes)


def check_backend(settings: Settings, env: Mapping[str, str] = os.environ) -> list[str]:
    """Validate the backend's configuration in the engine, and return any warnings about it.

    The engine checks it so that errors are raised where the user sees them, since an embedded node
    could only write them to its own log.

    The check is skipped if the engine may not start its own node, because such an engine needs
    neither the backend's library nor the backend's configuration files. Under direct transfer the
    engine needs both, so the check always runs.
    """
    if driver := direct_driver(settings, env):
        return list(driver.notes)
    if not settings.backend:
        return []
    if not embedded_node.is_allowed(settings):
        return ["backend has no effect on the pool: this engine uses a node that it does not start"]
    return list(open_driver(settings.backend, env).notes)


def failed_load_consequence(settings: Settings) -> str:
    """Return a clause that says what follows when a failed load fails its request, instead of being
    recomputed. The connector puts the clause into a warning at start-up.
    """
    if direct_driver(settings):
        return "a request fails if the backend loses a page between its lookup and its load"
    return "a hit is reported only once the node holds its pages in memory"
