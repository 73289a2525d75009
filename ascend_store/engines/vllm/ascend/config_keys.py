"""Translates the settings and environment variables of vllm-ascend's AscendStoreConnector.

An existing configuration can then be used with this connector. A test checks that the tables in
docs/getting-started/from-vllm-ascend.md match those here. Each backend's driver handles that
backend's own files and variables.
"""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from typing import NamedTuple

from ascend_store.compat import StrEnum
from ascend_store.core.errors import SettingsError
from ascend_store.settings import Settings, load_settings


class KeyTreatment(StrEnum):
    """What this connector does with one of vllm-ascend's settings."""

    HONOURED = "honoured"
    """The setting takes effect."""
    ACCEPTED = "accepted"
    """The setting has no effect, and the engine logs a warning."""
    REFUSED = "refused"
    """The engine fails to start."""
    LEFT = "left"
    """The setting is ignored here, because another part of vllm-ascend reads it."""


class AscendKey(NamedTuple):
    """The treatment of one setting, and the explanation that the user sees."""

    treatment: KeyTreatment
    why: str


def _keys_with(treatment: KeyTreatment, reasons: Mapping[str, str]) -> dict[str, AscendKey]:
    """Return an `AscendKey` with this `treatment` for each setting that `reasons` names.

    Each key of `reasons` lists one or more settings, separated by spaces, and its value is the
    explanation that they share.
    """
    return {
        name: AscendKey(treatment, why) for names, why in reasons.items() for name in names.split()
    }


_HONOURED = {
    "backend": "it names the backend of a node that this engine starts, or of direct transfer",
    "enable_lookup": "it sets whether the engine loads from the pool",
    "save_decode_cache": "it saves what the engine generates, and lets a consumer save",
    "consumer_is_to_load": "on a consumer it is an alias of enable_lookup",
    "consumer_is_to_put": "on a consumer it is an alias of save_decode_cache",
    "cache_prefix": "only engines with the same prefix share pages",
}
_ACCEPTED = {
    "lookup_rpc_port mooncake_rpc_port use_scheduler_lookup parallel_prefix_group_lookup": (
        "the scheduler sends one lookup for each prompt directly to the node"
    ),
    "load_async": "every load is asynchronous",
    "use_layerwise": "all layers are loaded asynchronously, while other requests compute",
    "layerwise_prefetch_layers layerwise_independent_layers layerwise_max_transfer_blocks "
    "layerwise_max_transfer_bytes h2d_stagger_us shared_pool_prefetch": (
        "nothing is loaded layer by layer"
    ),
    "discard_partial_chunks": "only whole blocks are stored",
    "prefill_tp_size decode_tp_size store_tp_size prefill_pp_size prefill_pp_layer_partition": (
        "the pool records each writer's layout, so none is declared in advance"
    ),
    "prefill_dcp_size decode_dcp_size prefill_pcp_size decode_pcp_size": (
        "engines with different context-parallel sizes do not share pages"
    ),
    "store_lease_ttl_ms": "a page's lease lasts for as long as its copy takes",
    "coalesce_prefix_reads": "the node fetches a page once, however many requests want it",
    "qos_priority register_buffer": "the backend accesses only host memory, never the KV cache",
}
_REFUSED = {
    "layerwise_num_shared_buffers": (
        "layers would share device buffers, which only vllm-ascend's own connector can refill"
    ),
    "handoff_ttl_s background_pd_receive": (
        "it belongs to LayerwisePoolConnector, which handover and handover_timeout replace"
    ),
}
_LEFT = {
    "ascend_local_comm_res_path dspark_aux_hidden_state_layer_ids prefill decode": (
        "vllm-ascend's own worker and config read it, whatever the connector"
    ),
}
KEYS = (
    _keys_with(KeyTreatment.HONOURED, _HONOURED)
    | _keys_with(KeyTreatment.ACCEPTED, _ACCEPTED)
    | _keys_with(KeyTreatment.REFUSED, _REFUSED)
    | _keys_with(KeyTreatment.LEFT, _LEFT)
)
VARIABLES = {
    "PYTHONHASHSEED": AscendKey(
        KeyTreatment.HONOURED, "only engines with the same value share pages"
    ),
    "VLLM_RPC_BASE_PATH": AscendKey(
        KeyTreatment.ACCEPTED, "the node's socket is in the folder that dir names"
    ),
    "VLLM_PREFIX_CACHE_RETENTION_INTERVAL": AscendKey(
        KeyTreatment.ACCEPTED, "window and Mamba states are saved where prompts end or fork"
    ),
}

HARMLESS_OPTIONS = {
    "ascend_compilation_config",
    "ascend_log_path",
    "enable_balance_scheduling",
    "enable_cpu_binding",
    "mlapo_keep_prefill_weights",
    "recompute_scheduler_enable",
    "scheduler_config",
}
"""The options of `additional_config` that are left out of the namespace.

Prefill and decode engines often differ in these options, which do not change the KV.
"""

_RENAMED_KEYS = {"consumer_is_to_load": "enable_lookup", "consumer_is_to_put": "save_decode_cache"}
_OUR_KEYS = {setting.name for setting in fields(Settings)} | {"config"}


def translate(given: Mapping[str, object], role: str) -> tuple[dict[str, object], list[str]]:
    """Convert a `kv_connector_extra_config` to this connector's settings.

    Return the settings, and a warning for each key that has no effect. Raises `SettingsError` for a
    key that is refused, misspelt, or in conflict with another.
    """
    given = {key: value for key, value in given.items() if value is not None}
    translated: dict[str, object] = {}
    notes = []
    for key, value in given.items():
        rule = KEYS.get(key)
        if rule is None:
            _raise_if_misspelt_ascend_key(key)
            translated[key] = value
        elif rule.treatment is KeyTreatment.REFUSED:
            raise SettingsError(f"setting {key!r} is refused: {rule.why}")
        elif rule.treatment is KeyTreatment.ACCEPTED:
            notes.append(_no_effect_note(key, rule.why))
        elif rule.treatment is KeyTreatment.LEFT:
            continue
        elif key not in _RENAMED_KEYS:
            translated[key] = value
        elif role != "kv_consumer":
            notes.append(_no_effect_note(key, "only a kv_consumer reads it"))
        else:
            new = _RENAMED_KEYS[key]
            translated[new] = read_flag(key, value)
            if new in given and read_flag(new, given[new]) != translated[new]:
                raise SettingsError(f"settings {key!r} and {new!r} disagree; keep only {new!r}")
    return translated, notes


def variable_notes(env: Mapping[str, str]) -> list[str]:
    """Return a warning for each of vllm-ascend's variables that is set and has no effect."""
    accepted = {
        name: rule for name, rule in VARIABLES.items() if rule.treatment is KeyTreatment.ACCEPTED
    }
    return [_no_effect_note(name, rule.why) for name, rule in accepted.items() if env.get(name)]


def check_backend(address: str) -> None:
    """Raise `SettingsError` for a backend that only vllm-ascend's own connector supports."""
    if address.lower() == "mooncake_memfabric":
        raise SettingsError(
            "setting backend: mooncake_memfabric is refused: it is bound to the device, and the "
            "pool moves pages through host memory. Use mooncake"
        )


def namespace_options(additional_config: object) -> object:
    """Return the part of `additional_config` that belongs in the namespace.

    Every unknown option is included, because it may change the KV, as `enable_kv_nz` does.
    """
    if not isinstance(additional_config, dict):
        return additional_config
    return {key: value for key, value in additional_config.items() if key not in HARMLESS_OPTIONS}


def _no_effect_note(name: str, why: str) -> str:
    return f"{name} has no effect on the pool: {why}"


def read_flag(name: str, value: object) -> bool:
    """Parse a boolean by the rules of the pool's own settings. `name` is for the error message."""
    try:
        return bool(load_settings({"enable_lookup": value}, env={}).enable_lookup)
    except SettingsError:
        raise SettingsError(f"setting {name!r} is {value!r}: expected true or false") from None


def _raise_if_misspelt_ascend_key(key: str) -> None:
    """Raise `SettingsError` if the closest match for an unknown key is one of vllm-ascend's.

    `load_settings` refuses all other unknown keys, but it can suggest only the pool's own names.
    """
    matches = difflib.get_close_matches(key.lower(), _OUR_KEYS | KEYS.keys(), n=1)
    if matches and matches[0] not in _OUR_KEYS:
        raise SettingsError(f"unknown setting {key!r}: did you mean {matches[0]!r}?")
