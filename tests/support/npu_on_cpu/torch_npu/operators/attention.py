"""torch-npu's operators that write a paged KV cache, read it, and attend over it.

A cache has the shape [blocks, tokens of a block, ...]. It may be a strided view of a larger page,
so it is only ever indexed, never reshaped. A slot is `block * block_size + offset in the block`.
"""

import math
from itertools import pairwise

import torch

__all__ = [
    "_npu_reshape_and_cache",
    "npu_attention_update",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_gather_pa_kv_cache",
    "npu_scatter_pa_kv_cache",
]

# The values of `sparse_mode`.
NO_MASK, CAUSAL, SLIDING_WINDOW = 0, 3, 4


def write_slots(cache, slots, rows):
    """Write one row to each slot of a paged cache. Negative slots are padding, and are skipped."""
    is_real = slots >= 0
    slots, block_size = slots[is_real].long(), cache.shape[1]
    cache[slots // block_size, slots % block_size] = rows[is_real]


def read_tokens(cache, block_ids, start, end):
    """Return the rows of a sequence's tokens from `start` to `end`, given its block table row."""
    blocks = block_ids[: math.ceil(end / cache.shape[1])]
    return cache.index_select(0, blocks).flatten(0, 1)[start:end]


def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    write_slots(key_cache, slot_indices, key)
    write_slots(value_cache, slot_indices, value)


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    assert cache_mode == "Norm", cache_mode
    _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping)


def npu_gather_pa_kv_cache(key_cache, value_cache, block_table, lengths, *, seq_offset, key, value):
    """Fill `key` and `value` with a range of each sequence's cached tokens, one after another."""
    ranges = list(zip(block_table, seq_offset.tolist(), lengths.tolist(), strict=True))
    for cache, output in ((key_cache, key), (value_cache, value)):
        rows = [read_tokens(cache, blocks, start, start + count) for blocks, start, count in ranges]
        torch.cat(rows, out=output)


def npu_paged_cache_load(key_cache, value_cache, block_table, lengths, *, seq_starts, key, value):
    """Do the same under the name that vllm-ascend 0.23 calls, in `torch_npu.atb`."""
    npu_gather_pa_kv_cache(
        key_cache, value_cache, block_table, lengths, seq_offset=seq_starts, key=key, value=value
    )


def _attend(query, key, value, scale, sparse_mode, pre_tokens):
    """Return one sequence's attention output, [T, N, D], and its scores, [N, T, keys].

    The queries are the sequence's last tokens. Each head of `key` serves a run of query heads.
    """
    (num_queries, num_heads, _), (num_keys, num_kv_heads, _) = query.shape, key.shape
    grouped = (query.float() * scale).transpose(0, 1).reshape(num_kv_heads, -1, query.shape[-1])
    scores = (grouped @ key.float().permute(1, 2, 0)).view(num_heads, num_queries, num_keys)
    if sparse_mode != NO_MASK:
        first_position = num_keys - num_queries
        is_seen = query.new_ones((num_queries, num_keys), dtype=torch.bool).tril_(first_position)
        if sparse_mode == SLIDING_WINDOW:
            is_seen.triu_(first_position - pre_tokens)
        scores.masked_fill_(~is_seen, -torch.inf)
    weights = scores.softmax(-1).view(num_kv_heads, grouped.shape[1], num_keys)
    output = weights @ value.float().transpose(0, 1)
    return output.view(num_heads, num_queries, -1).transpose(0, 1), scores


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    input_layout,
    num_heads,
    num_key_value_heads,
    scale,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    sparse_mode,
    query_rope=None,
    key_rope=None,
    atten_mask=None,
    block_table=None,
    block_size=0,
    pre_tokens=None,
    next_tokens=None,
    antiquant_mode=0,
    antiquant_scale=None,
    softmax_lse_flag=False,
):
    """Return the attention output and, if asked, the log-sum-exp of each query's scores.

    `actual_seq_lengths` holds where each sequence's queries end. With a block table, the keys and
    values are paged caches, and `actual_seq_lengths_kv` holds each sequence's length. Without one,
    they are packed like the queries, and it holds where each sequence ends. MLA passes the rotary
    part of its queries and keys separately. `atten_mask` is a fixed triangle, so it is not read.
    """
    assert input_layout == "TND", input_layout
    assert sparse_mode in (NO_MASK, CAUSAL, SLIDING_WINDOW), sparse_mode
    assert antiquant_scale is None and query.shape[1] == num_heads
    assert block_table is None or key.shape[1] == block_size

    def rows_of(tensor, sequence):
        end = actual_seq_lengths_kv[sequence]
        if block_table is None:
            rows = tensor[actual_seq_lengths_kv[sequence - 1] if sequence else 0 : end]
        else:
            rows = read_tokens(tensor, block_table[sequence], 0, end)
        return rows.flatten(1).unflatten(1, (num_key_value_heads, -1))

    if query_rope is not None:
        query = torch.cat((query, query_rope), -1)
    outputs, log_sums = [], []
    for sequence, (start, end) in enumerate(pairwise([0, *actual_seq_lengths])):
        if start == end:
            continue
        keys, values = rows_of(key, sequence), rows_of(value, sequence)
        if key_rope is not None:
            keys = torch.cat((keys, rows_of(key_rope, sequence)), -1)
        output, scores = _attend(query[start:end], keys, values, scale, sparse_mode, pre_tokens)
        outputs.append(output)
        if softmax_lse_flag:
            log_sums.append(scores.logsumexp(-1).T.unsqueeze(-1))
    log_sum = torch.cat(log_sums) if softmax_lse_flag else query.new_empty(0)
    return torch.cat(outputs).to(query.dtype), log_sum


def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    query_rope,
    key_rope,
    input_layout,
    num_query_heads,
    num_key_value_heads,
    softmax_scale,
    block_table,
    block_size,
    actual_seq_qlen,
    actual_seq_kvlen,
    sparse_mode,
    atten_mask,
):
    """Attend as MLA does while it decodes, over caches of the shape [blocks, N, tokens, D].

    The two halves of `input_layout` name the shapes of the queries and of the output.
    """
    assert input_layout in ("BNSD_NBSD", "TND_NTD"), input_layout
    if input_layout == "BNSD_NBSD":
        assert query.shape[2] == 1, "each sequence must have one query"
        query, query_rope = query.squeeze(2), query_rope.squeeze(2)
        actual_seq_qlen = range(1, len(query) + 1)
    output, log_sum = npu_fused_infer_attention_score(
        query,
        key.transpose(1, 2),
        value.transpose(1, 2),
        query_rope=query_rope,
        key_rope=key_rope.transpose(1, 2),
        input_layout="TND",
        num_heads=num_query_heads,
        num_key_value_heads=num_key_value_heads,
        scale=softmax_scale,
        block_table=block_table,
        block_size=block_size,
        actual_seq_lengths=actual_seq_qlen,
        actual_seq_lengths_kv=actual_seq_kvlen,
        sparse_mode=sparse_mode,
    )
    output = output.transpose(0, 1).contiguous()
    return output.unsqueeze(2) if input_layout == "BNSD_NBSD" else output, log_sum


def npu_attention_update(log_sums, outputs, update_type):
    """Merge the attention outputs that the same queries got from separate ranges of keys."""
    log_sums = torch.stack(log_sums)
    merged = (log_sums.softmax(0).unsqueeze(-1) * torch.stack(outputs)).sum(0)
    return merged, log_sums.logsumexp(0) if update_type == 1 else None
