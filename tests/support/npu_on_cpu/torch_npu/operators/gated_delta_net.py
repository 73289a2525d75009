"""The operators of `fla_npu.ops.ascendc` that a Gated DeltaNet layer calls.

The layer keeps two states for each sequence, each in a block of the engine's cache:

    the convolution's state  [blocks, kernel width - 1, channels]: the last inputs, oldest first
    the recurrent state      [blocks, value heads, value size, key size]

Both are strided views of a padded page. Speculative decoding is not supported.
"""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F


def causal_conv1d_fn(
    x,
    weight,
    bias,
    *,
    conv_states,
    query_start_loc,
    cache_indices,
    has_initial_state,
    activation,
    null_block_id,
    pad_slot_id=-1,
    head_num=0,
):
    """Convolve packed sequences, [T, channels], and leave each one's last inputs in its state.

    `weight` is [kernel width, channels]. Given `head_num`, the result is [N, T, D].
    """
    assert activation == "silu" and bias is None
    assert conv_states.shape[1] == len(weight) - 1
    output = torch.zeros_like(x)
    sequences = zip(
        pairwise(query_start_loc.tolist()),
        cache_indices.tolist(),
        has_initial_state.tolist(),
        strict=True,
    )
    for (start, end), block, resumes in sequences:
        if start == end or block in (null_block_id, pad_slot_id):
            continue
        state = conv_states[block]
        inputs = torch.cat((state if resumes else torch.zeros_like(state), x[start:end])).float()
        windows = inputs.unfold(0, end - start, 1).transpose(1, 2)  # [kernel width, T, channels]
        output[start:end] = F.silu((windows * weight.unsqueeze(1)).sum(0))
        state.copy_(inputs[end - start :])
    if head_num:
        return output.unflatten(1, (head_num, -1)).transpose(0, 1).contiguous()
    return output


def causal_conv1d_update(
    x,
    conv_states,
    weight,
    *,
    bias,
    activation,
    conv_state_indices,
    query_start_loc,
    max_query_len,
    null_block_id,
    out,
):
    """Convolve the next token of each decoding sequence."""
    assert max_query_len == 1
    output = causal_conv1d_fn(
        x,
        weight,
        bias,
        conv_states=conv_states,
        query_start_loc=query_start_loc,
        cache_indices=conv_state_indices,
        has_initial_state=torch.ones_like(conv_state_indices),
        activation=activation,
        null_block_id=null_block_id,
    )
    return out.copy_(output)


def _l2_normalised(x):
    x = x.float()
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _delta_rule(query, key, value, log_decay, beta, state):
    """Run the gated delta rule over a chunk of tokens. Return the output and the new state.

    The inputs are [N, T, ...]. For each head, and each token in turn, the rule is:

        state  = state * exp(log_decay)
        update = beta * (value - state @ key)
        state  = state + outer(update, key)
        output = state @ query

    A token's update is linear in the updates before it. So one triangular system gives all of the
    chunk's updates, which is much faster in torch than a loop over the tokens.
    """
    heads_per_key = len(value) // len(key)
    query, key = (each.float().repeat_interleave(heads_per_key, 0) for each in (query, key))
    beta, state = beta.float().unsqueeze(-1), state.float()
    total = log_decay.cumsum(-1).unsqueeze(-1)
    since_start = total.exp()
    between = (total - total.mT).exp().tril()  # the decay from the column's token to the row's

    updates = torch.linalg.solve_triangular(
        beta * between * (key @ key.mT),
        beta * (value - since_start * (key @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    output = since_start * (query @ state.mT) + (between * (query @ key.mT)) @ updates
    until_end = between[:, -1].unsqueeze(-1)
    return output, since_start[:, -1:] * state + updates.mT @ (until_end * key)


def chunk_gated_delta_rule_fwd(
    q,
    k,
    v,
    g,
    beta,
    *,
    initial_state,
    output_final_state,
    cu_seqlens,
    chunk_size,
    chunk_indices,
    scale,
    layout,
    use_qk_l2norm_in_kernel,
    state_v_first,
    disable_recompute,
    use_exp2,
    use_beta_sigmoid_in_kernel,
    allow_neg_eigval,
):
    """Prefill packed sequences. Return the output, [1, T, N, D], and each sequence's last state.

    `layout` is that of `q`, `k` and `v`. The gates `g` and `beta` are always [1, T, N].
    """
    assert output_final_state and use_qk_l2norm_in_kernel and state_v_first
    assert not (use_exp2 or use_beta_sigmoid_in_kernel or allow_neg_eigval)
    assert layout in ("BNSD", "BSND"), layout
    if layout == "BSND":
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    inputs = (_l2_normalised(q[0]) * scale, _l2_normalised(k[0]), v[0], g[0].T, beta[0].T)
    outputs, final_states = [], []
    for (start, end), state in zip(pairwise(cu_seqlens), initial_state, strict=True):
        chunks = (each[:, start:end].split(chunk_size, 1) for each in inputs)
        for chunk in zip(*chunks, strict=True):
            output, state = _delta_rule(*chunk, state)
            outputs.append(output.transpose(0, 1))
        final_states.append(state)
    return torch.cat(outputs).unsqueeze(0).to(v.dtype), torch.stack(final_states)


def recurrent_gated_delta_rule(
    query,
    key,
    value,
    states,
    *,
    g,
    beta,
    scale,
    actual_seq_lengths,
    ssm_state_indices,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    A_log=None,
    dt_bias=None,
):
    """Decode one token of each sequence, [T, N, D], and update its recurrent state in place.

    `actual_seq_lengths` holds the number of tokens to skip, and then each sequence's length.
    """
    if use_qk_l2norm_in_kernel:
        query, key = _l2_normalised(query), _l2_normalised(key)
    if use_gate_in_kernel:
        g = -A_log.exp() * F.softplus(g + dt_bias)
    if use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid()
    inputs = [each.transpose(0, 1) for each in (query.float() * scale, key, value, g, beta)]
    output, blocks = torch.zeros_like(value), ssm_state_indices.tolist()
    for start, end in pairwise(accumulate(actual_seq_lengths.tolist())):
        assert end == start + 1, "each sequence must have one token"
        state = states[blocks[start]]
        result, new_state = _delta_rule(*(each[:, start:end] for each in inputs), state)
        output[start] = result.squeeze(1)
        state.copy_(new_state)
    return output
