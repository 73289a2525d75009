"""What becomes of each name that vllm-ascend's AscendStoreConnector reads.

docs/getting-started/from-vllm-ascend.md repeats these tables.
Each backend's driver handles that backend's own files and variables.
"""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from typing import NamedTuple

from ascend_store.compat import StrEnum
from ascend_store.core.errors import SettingsError
from ascend_store.settings import Settings, load_settings


class KeyTreatment(StrEnum):
    HONOURED = "honoured"
    ACCEPTED = "accepted"
    REFUSED = "refused"
    LEFT = "left"


class AscendKey(NamedTuple):
    fate: KeyTreatment
    why: str


def _rules(fate: KeyTreatment, whys: Mapping[str, str]) -> dict[str, AscendKey]:
    return {name: AscendKey(fate, why) for names, why in whys.items() for name in names.split()}


_HONOURED = {
    "backend": "it names the backend of a node that this engine starts, or of direct transfer",
    "enable_lookup": "it says whether the engine loads from the pool",
    "save_decode_cache": "it saves what the engine generates, and lets a consumer save",
    "consumer_is_to_load": "on a consumer it is enable_lookup",
    "consumer_is_to_put": "on a consumer it is save_decode_cache",
    "cache_prefix": "only engines with the same prefix share pages",
}
_ACCEPTED = {
    "lookup_rpc_port mooncake_rpc_port use_scheduler_lookup parallel_prefix_group_lookup": (
        "the scheduler asks the node itself, once for all of a prompt's groups"
    ),
    "load_async": "every load is asynchronous",
    "use_layerwise": "the asynchronous load brings all layers while other requests compute",
    "layerwise_prefetch_layers layerwise_independent_layers layerwise_max_transfer_blocks "
    "layerwise_max_transfer_bytes h2d_stagger_us shared_pool_prefetch": (
        "nothing is loaded layer by layer"
    ),
    "discard_partial_chunks": "only whole blocks are stored",
    "prefill_tp_size decode_tp_size store_tp_size prefill_pp_size prefill_pp_layer_partition": (
        "each page tells which layout wrote it, so none is declared in advance"
    ),
    "prefill_dcp_size decode_dcp_size prefill_pcp_size decode_pcp_size": (
        "engines with different context-parallel sizes do not share pages"
    ),
    "store_lease_ttl_ms": "a page is held for as long as its copy takes",
    "coalesce_prefix_reads": "the node fetches a page once, however many requests want it",
    "qos_priority register_buffer": "the backend reaches host memory, never the KV cache",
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
    _rules(KeyTreatment.HONOURED, _HONOURED)
    | _rules(KeyTreatment.ACCEPTED, _ACCEPTED)
    | _rules(KeyTreatment.REFUSED, _REFUSED)
    | _rules(KeyTreatment.LEFT, _LEFT)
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
"""Of `additional_config`. Prefill and decode engines differ in these, and their KV does not."""

_SUCCESSORS = {"consumer_is_to_load": "enable_lookup", "consumer_is_to_put": "save_decode_cache"}
_OUR_KEYS = {setting.name for setting in fields(Settings)} | {"config"}


def translate(given: Mapping[str, object], role: str) -> tuple[dict[str, object], list[str]]:
    """The keys as our settings, and a line for each that has no effect."""
    given = {key: value for key, value in given.items() if value is not None}
    ours: dict[str, object] = {}
    notes = []
    for key, value in given.items():
        rule = KEYS.get(key)
        if rule is None:
            _suggest_one_of_theirs(key)
            ours[key] = value
        elif rule.fate is KeyTreatment.REFUSED:
            raise SettingsError(f"setting {key!r} is refused: {rule.why}")
        elif rule.fate is KeyTreatment.ACCEPTED:
            notes.append(_note(key, rule.why))
        elif rule.fate is KeyTreatment.LEFT:
            continue
        elif key not in _SUCCESSORS:
            ours[key] = value
        elif role != "kv_consumer":
            notes.append(_note(key, "only a kv_consumer reads it"))
        else:
            new = _SUCCESSORS[key]
            ours[new] = read_flag(key, value)
            if new in given and read_flag(new, given[new]) != ours[new]:
                raise SettingsError(f"settings {key!r} and {new!r} disagree; keep the second")
    return ours, notes


def variable_notes(env: Mapping[str, str]) -> list[str]:
    accepted = {
        name: rule for name, rule in VARIABLES.items() if rule.fate is KeyTreatment.ACCEPTED
    }
    return [_note(name, rule.why) for name, rule in accepted.items() if env.get(name)]


def check_backend(address: str) -> None:
    if address.lower() == "mooncake_memfabric":
        raise SettingsError(
            "setting backend: mooncake_memfabric is refused: it is bound to the device, and the "
            "pool moves pages through host memory. Use mooncake"
        )


def options_that_count(additional_config: object) -> object:
    """For the namespace. An option that is not known may change the KV, as `enable_kv_nz` does."""
    if not isinstance(additional_config, dict):
        return additional_config
    return {key: value for key, value in additional_config.items() if key not in HARMLESS_OPTIONS}


def _note(name: str, why: str) -> str:
    return f"{name} has no effect on the pool: {why}"


def read_flag(name: str, value: object) -> bool:
    try:
        return bool(load_settings({"enable_lookup": value}, env={}).enable_lookup)
    except SettingsError:
        raise SettingsError(f"setting {name!r} is {value!r}: expected true or false") from None


def _suggest_one_of_theirs(key: str) -> None:
    """`load_settings` refuses the other unknown keys, and knows only our names."""
    near = difflib.get_close_matches(key.lower(), _OUR_KEYS | KEYS.keys(), n=1)
    if near and near[0] not in _OUR_KEYS:
        raise SettingsError(f"unknown setting {key!r}: did you mean {near[0]!r}?")
