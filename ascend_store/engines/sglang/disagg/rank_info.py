"""Describes an SGLang rank's buffers, and what another server must match to receive its KV."""

import re
import secrets
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel

from ascend_store.core.errors import UnsupportedError
from ascend_store.core.namespace import Namespace, digest
from ascend_store.engines.sglang.disagg.buffer_groups import BufferGroup
from ascend_store.engines.sglang.disagg.room_messages import DIGEST_PREFIX, PROTOCOL
from ascend_store.engines.sglang.identity import namespace_fields
from ascend_store.engines.sglang.identity.weight_tracker import AS_LOADED, WeightState
from ascend_store.settings import Settings
from ascend_store.storage.tier_config import direct_driver
from ascend_store.worker.devices import open_by_address

_KNOWN_STATES = {"mamba", "swa", "swa_ring", "dsa", "dsa_tail", "c128_state", "request_row"}
_KNOWN_STATES |= {"qsa_pending", "qsa_compressed", "minimax_index_k", "minimax_dense_kv"}
_KNOWN_STATES |= {"block_scale", "block_scale_swa"}
"""SGLang's state types (caches other than the main KV) that P/D transfer supports.

They can be copied as plain blocks, because a block's offset in its buffer is the block's id times
the block's size. For `dsa_tail`, SGLang passes several indices, of which only the first is a block
id.
"""
_KERNEL_OPTIONS = re.compile(r".*backend|enable_flashindexer")
_WEIGHT_SHARDING_OPTIONS = re.compile(
    r"(tp|(attn_)?dp|ep|\w+_(vp|dwdp))_size|moe_\w+|enable_dp_\w+"
)


def refuse_unsupported(args: Any, settings: Settings) -> None:
    """Raise `UnsupportedError` if the server uses a feature that P/D transfer cannot support."""
    options, parallel = namespace_fields.arguments(), get_parallel()
    refused = {
        "pipeline parallelism": parallel.pp_size > 1,
        "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "a cache that is sharded by page": parallel.enable_kv_cache_sharding,
        # Unified memory moves pages at any time, and waits only for the sends of SGLang's own
        # backends.
        "unified memory": options["enable_unified_memory"],
        "HiSparse": options["enable_hisparse"],
        "SGLANG_DISAGG_STAGING_BUFFER": envs.SGLANG_DISAGG_STAGING_BUFFER.get(),
        "direct transfer": direct_driver(settings) is not None,
        **{f"the state {kind.value}": kind.value not in _KNOWN_STATES for kind in args.state_types},
    }
    if names := [name for name, is_used in refused.items() if is_used]:
        raise UnsupportedError(f"the transfer backend ascend_store does not support {names[0]}")


def num_shared_heads(args: Any, is_mla: bool) -> int:
    """Return the total number of KV heads that the TP ranks divide among them, which is 1 for MLA.

    Return 0 if the cache cannot be split by head, so that both servers need the same TP size.
    """
    states = {kind.value for kind in args.state_types}
    is_uniform = len(set(args.kv_item_lens).union(*args.state_item_lens)) == 1
    if is_mla:  # a draft model may have ordinary attention heads
        is_latent = not args.num_draft_entries or len(set(args.kv_item_lens)) == 1
        return int(is_latent and not args.draft_kv_head_num and states <= {"dsa"})
    is_plain = not states or (
        states == {"swa"} and is_uniform and args.swa_kv_cache_layout == "nhd"
    )
    return namespace_fields.num_plain_heads() if is_plain and not args.num_draft_entries else 0


def find_groups(args: Any, is_mla: bool, scheduler: Any, settings: Settings) -> list[BufferGroup]:
    """Return the rank's buffer groups: the KV pages, each kind of state, and the first token."""
    rank = get_parallel().attn_tp_rank, get_parallel().attn_tp_size
    num_heads = num_shared_heads(args, is_mla)
    heads_and_rows = (num_heads, 1 if is_mla else args.page_size) if num_heads else (rank[1], 1)
    kind = torch.device(scheduler.device).type
    torch_device = torch.device(kind) if kind == "cpu" else torch.device(kind, args.gpu_id)
    device = open_by_address(torch_device, settings.copy_threads)
    states = (args.state_data_ptrs, args.state_data_lens, args.state_item_lens)
    caches = [
        ("kv", args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens),
        *zip((kind.value for kind in args.state_types), *states, strict=True),
    ]
    groups = [
        BufferGroup(name, list(zip(*lists, strict=True)), device, rank, *heads_and_rows)
        for name, *lists in caches
    ]
    first_token_buffers = list(
        zip(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens, strict=True)
    )
    torch_device = scheduler.disagg_metadata_buffers.output_ids.device
    return [
        *groups,
        BufferGroup("first_token", first_token_buffers, open_by_address(torch_device, 1), rank, 1),
    ]


def config_compat_fields(
    args: Any,
    is_mla: bool,
    groups: list[BufferGroup],
    fields: dict[str, object],
    settings: Settings,
) -> dict[str, str]:
    """Return the values from this server's configuration that must be equal on a prefill and a
    decode server, by name.

    The choice of kernels is left out. Prefill and decode servers often run different kernels, and
    SGLang lets those share one cache.
    """
    compat = {
        "protocol": PROTOCOL,
        "tenant": settings.tenant,
        "cache_prefix": settings.cache_prefix,
        "tp_size": "any" if num_shared_heads(args, is_mla) else get_parallel().attn_tp_size,
        "page_size": args.page_size,
        "kv_layout": [args.kv_cache_dtype_str, args.kv_layout, args.swa_kv_cache_layout],
        **{name: value for name, value in fields.items() if not _KERNEL_OPTIONS.fullmatch(name)},
    }
    layouts = {
        f"cache {number}": f"{group.name} of {group.layout_summary}"
        for number, group in enumerate(groups)
    }
    return dict(Namespace(compat).summary()) | layouts


def weight_compat_fields(state: WeightState) -> dict[str, str]:
    """Return the values that identify the weights, which must be equal on a prefill and a decode
    server.

    During a weight update, the values match no other server's.
    """
    compat = {"weights": (state.label or f"changing {secrets.token_hex(16)}")[:1024]}
    if state.name is None:
        return compat
    compat |= {f"{DIGEST_PREFIX} the model's code and adapters": digest(state.fields)}
    if state.label == AS_LOADED:
        compat[f"{DIGEST_PREFIX} the checkpoint"] = state.name
    elif state.name.startswith("version "):
        # This digest combines the ranks' shards, so only the same parallel layout can match it.
        options = namespace_fields.arguments()
        layout = digest(
            {k: str(v) for k, v in options.items() if _WEIGHT_SHARDING_OPTIONS.fullmatch(k)}
        )
        compat[f"{DIGEST_PREFIX} the weights in the layout {layout[:8]}"] = state.name.rpartition(
            " "
        )[2]
    return compat
