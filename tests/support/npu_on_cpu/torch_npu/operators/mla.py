"""torch-npu's operators for the rotary embedding and the cache of multi-head latent attention.

MLA caches two tensors for each token: the normalised latent vector, and the rotary part of the key.
"""

import torch

from .attention import write_slots
from .layers import npu_rms_norm

__all__ = ["npu_interleave_rope", "npu_kv_rmsnorm_rope_cache"]


def npu_interleave_rope(x, cos, sin):
    """Rotate each pair of neighbours. The result has all pairs' first halves, then their second."""
    even, odd = x[..., ::2].float(), x[..., 1::2].float()
    return (torch.cat((even, odd), -1) * cos + torch.cat((-odd, even), -1) * sin).to(x.dtype)


def npu_kv_rmsnorm_rope_cache(
    kv,
    gamma,
    cos,
    sin,
    slots,
    rope_cache,
    latent_cache,
    *,
    epsilon,
    cache_mode,
    c_kv_scale=None,
    is_output_kv=False,
):
    """Normalise the latent part of `kv`, [T, 1, 1, D], rotate the rest, and cache both.

    Return the two caches, and then the two new tensors if `is_output_kv` is set.
    """
    assert cache_mode == "PA" and c_kv_scale is None, "the cache must be neither NZ nor quantised"
    latent, rope = kv.split((latent_cache.shape[-1], rope_cache.shape[-1]), -1)
    latent, _ = npu_rms_norm(latent, gamma, epsilon)
    rope = npu_interleave_rope(rope, cos, sin)
    write_slots(latent_cache, slots, latent.squeeze(2))
    write_slots(rope_cache, slots, rope.squeeze(2))
    if not is_output_kv:
        rope = latent = None
    return rope_cache, latent_cache, rope, latent
