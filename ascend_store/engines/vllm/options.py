"""What a `kv_transfer_config` asks of the pool."""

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
    settings: Settings
    loads: bool
    saving: SavePolicy
    notes: list[str]
    """A line for each thing that was given and has no effect."""


def read_options(
    transfer: "KVTransferConfig", env: Mapping[str, str] = os.environ
) -> ConnectorOptions:
    """Return the settings, and what the engine's role loads and saves under them."""
    old_name, consumer = transfer.kv_connector in OLD_NAMES, transfer.kv_role == "kv_consumer"
    given, notes = config_keys.translate(transfer.kv_connector_extra_config, transfer.kv_role)
    defaults: dict[str, object] = {"enable_lookup": True, "save_decode_cache": not consumer}
    if old_name:
        defaults = {"enable_lookup": not consumer, "backend": "mooncake"}
        notes += config_keys.variable_notes(env)
    settings = load_settings(given, env, defaults)
    if settings.handover and transfer.kv_role != "kv_producer":
        defaults |= {"enable_lookup": True, "save_decode_cache": True}
        settings = load_settings(given, env, defaults)
    if settings.handover and transfer.kv_role != "kv_producer" and not settings.enable_lookup:
        raise SettingsError(f"setting 'handover' needs enable_lookup on a {transfer.kv_role}")
    config_keys.check_backend(settings.backend)
    saves_output = bool(settings.save_decode_cache)
    # Such a consumer, once it saves, also fills in what the pool lacks of the prompt.
    fills_in = (old_name or settings.handover) and saves_output
    saving = SavePolicy(not consumer or fills_in, saves_output)
    return ConnectorOptions(settings, bool(settings.enable_lookup), saving, notes)


def check_backend(settings: Settings, env: Mapping[str, str] = os.environ) -> list[str]:
    """Raise what the node could only write to its log, and give the driver's notes.

    Beside a served node, the engine's container needs neither the library nor its files, unless it
    moves its pages itself.
    """
    if driver := direct_driver(settings, env):
        return list(driver.notes)
    if not settings.backend:
        return []
    if not embedded_node.is_allowed(settings):
        return ["backend has no effect on the pool: this engine uses a node that it does not start"]
    return list(open_driver(settings.backend, env).notes)


def failed_load_consequence(settings: Settings) -> str:
    """Return the end of the warning for an engine that cannot recompute a failed load."""
    if direct_driver(settings):
        return "a request fails if the backend loses a page between its lookup and its load"
    return "a hit is reported only once the node holds its pages in memory"
