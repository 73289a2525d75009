"""What a rank of an SGLang server holds, and on what terms another server may have it."""

import re
import secrets
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.namespace import Namespace, digest
from ascend_store.engines.sglang.disagg.buffer_groups import BufferGroup
from ascend_store.engines.sglang.disagg.room_messages import DIGEST, PROTOCOL
from ascend_store.engines.sglang.identity import namespace_fields
from ascend_store.engines.sglang.identity.weight_tracker import AS_LOADED, WeightState
from ascend_store.settings import Settings
from ascend_store.storage.tier_config import direct_driver
from ascend_store.worker.devices import open_by_address

_KNOWN_STATES = {"mamba", "swa", "swa_ring", "dsa", "dsa_tail", "c128_state", "request_row"}
_KNOWN_STATES |= {"qsa_pending", "qsa_compressed", "minimax_index_k", "minimax_dense_kv"}
_KNOWN_STATES |= {"block_scale", "block_scale_swa"}
"""In these a block is at its id times its size. Of a `dsa_tail`, only the first index is an id."""
_KERNELS = re.compile(r".*backend|enable_flashindexer")
_DIVIDE_WEIGHTS = re.compile(r"(tp|(attn_)?dp|ep|\w+_(vp|dwdp))_size|moe_\w+|enable_dp_\w+")


def refuse_unsupported(args: Any, settings: Settings) -> None:
    given, parallel = namespace_fields.arguments(), get_parallel()
    refused = {
        "pipeline parallelism": parallel.pp_size > 1,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "a cache that is sharded by page": parallel.enable_kv_cache_sharding,
        # It moves pages at any time, and waits only for the sends of SGLang's own backends.
        "unified memory": given["enable_unified_memory"],
        "HiSparse": given["enable_hisparse"],
        "SGLANG_DISAGG_STAGING_BUFFER": envs.SGLANG_DISAGG_STAGING_BUFFER.get(),
        "direct transfer": direct_driver(settings) is not None,
        **{f"the state {kind.value}": kind.value not in _KNOWN_STATES for kind in args.state_types},
    }
    if names := [name for name, is_used in refused.items() if is_used]:
        raise UnsupportedError(f"the transfer backend ascend_store does not support {names[0]}")


def num_shared_heads(args: Any, is_mla: bool) -> int:
    """How many heads the ranks divide among them. 0 if no other TP size can read this cache."""
    states = {kind.value for kind in args.state_types}
    is_uniform = len(set(args.kv_item_lens).union(*args.state_item_lens)) == 1
    if is_mla:  # a drafter may have plain heads
        is_latent = not args.num_draft_entries or len(set(args.kv_item_lens)) == 1
        return int(is_latent and not args.draft_kv_head_num and states <= {"dsa"})
    is_plain = not states or (
        states == {"swa"} and is_uniform and args.swa_kv_cache_layout == "nhd"
    )
    return namespace_fields.num_plain_heads() if is_plain and not args.num_draft_entries else 0


def find_groups(args: Any, is_mla: bool, scheduler: Any, settings: Settings) -> list[BufferGroup]:
    """The KV pages, each kind of state, and the first token's data."""
    rank = get_parallel().attn_tp_rank, get_parallel().attn_tp_size
    num_heads = num_shared_heads(args, is_mla)
    cut = (num_heads, 1 if is_mla else args.page_size) if num_heads else (rank[1], 1)
    kind = torch.device(scheduler.device).type
    where = torch.device(kind) if kind == "cpu" else torch.device(kind, args.gpu_id)
    device = open_by_address(where, settings.copy_threads)
    states = (args.state_data_ptrs, args.state_data_lens, args.state_item_lens)
    caches = [
        ("kv", args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens),
        *zip((kind.value for kind in args.state_types), *states, strict=True),
    ]
    groups = [
        BufferGroup(name, list(zip(*lists, strict=True)), device, rank, *cut)
        for name, *lists in caches
    ]
    first = list(zip(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens, strict=True))
    where = scheduler.disagg_metadata_buffers.output_ids.device
    return [*groups, BufferGroup("first_token", first, open_by_address(where, 1), rank, 1)]


def find_terms(
    args: Any,
    is_mla: bool,
    groups: list[BufferGroup],
    fields: dict[str, object],
    settings: Settings,
) -> dict[str, str]:
    """Prefill and decode often run different kernels, which SGLang lets share one cache."""
    terms = {
        "protocol": PROTOCOL,
        "tenant": settings.tenant,
        "cache_prefix": settings.cache_prefix,
        "tp_size": "any" if num_shared_heads(args, is_mla) else get_parallel().attn_tp_size,
        "page_size": args.page_size,
        "kv_layout": [args.kv_cache_dtype_str, args.kv_layout, args.swa_kv_cache_layout],
        **{name: value for name, value in fields.items() if not _KERNELS.fullmatch(name)},
    }
    forms = {f"cache {number}": f"{g.name} of {g.form}" for number, g in enumerate(groups)}
    return dict(Namespace(terms).summary()) | forms


def weight_terms(state: WeightState) -> dict[str, str]:
    """Return the terms for the weights. While they change, no other server's are the same."""
    terms = {"weights": (state.label or f"changing {secrets.token_hex(16)}")[:1024]}
    if state.name is None:
        return terms
    terms |= {f"{DIGEST} the model's code and adapters": digest(state.fields)}
    if state.label == AS_LOADED:
        terms[f"{DIGEST} the checkpoint"] = state.name
    elif state.name.startswith("version "):
        # This digest joins those of the ranks' parts, so no other parallel layout can match it.
        given = namespace_fields.arguments()
        layout = digest({k: str(v) for k, v in given.items() if _DIVIDE_WEIGHTS.fullmatch(k)})
        terms[f"{DIGEST} the weights in the layout {layout[:8]}"] = state.name.rpartition(" ")[2]
    return terms
