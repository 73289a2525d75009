"""torch-npu's operators that touch no cache."""

import torch
import torch.nn.functional as F

__all__ = [
    "_npu_matmul_add_fp32",
    "get_npu_format",
    "npu_add_rms_norm",
    "npu_format_cast",
    "npu_rms_norm",
    "npu_swiglu",
    "npu_top_k_top_p",
    "npu_transpose_batchmatmul",
]

ACL_FORMAT_ND = 2


def npu_format_cast(tensor, acl_format, **kwargs):
    """Return the tensor unchanged, since the stand-in has no private formats such as NZ."""
    return tensor


def get_npu_format(tensor):
    return ACL_FORMAT_ND


def npu_rms_norm(x, gamma, epsilon=1e-6):
    exact = x.float()
    scale = torch.rsqrt(exact.square().mean(-1, keepdim=True) + epsilon)
    return (exact * scale).to(x.dtype) * gamma, scale


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return F.silu(gate) * up


def npu_transpose_batchmatmul(x1, x2, *, perm_y):
    return torch.bmm(x1, x2).permute(perm_y).contiguous()


def _npu_matmul_add_fp32(x, weight, total):
    """Do nothing. vllm-ascend calls this once to warm up, and drops the result."""


def npu_top_k_top_p(logits, p=None, k=None):
    ranked, order = logits.float().sort(-1, descending=True)
    if k is not None:
        ranks = torch.arange(logits.shape[-1], device=logits.device)
        ranked.masked_fill_(ranks >= k[:, None], -torch.inf)
    if p is not None:
        shares = ranked.softmax(-1)
        ranked.masked_fill_(shares.cumsum(-1) - shares >= p[:, None], -torch.inf)
    return logits.scatter(-1, order, ranked.to(logits.dtype))
