"""A digest of a model's weights as they are in memory now."""

import hashlib

import torch

from ascend_store.worker.layout import PLAIN_NPU_FORMATS, has_private_format

_SAMPLES = 4096
"""The fewest elements of each parameter. Every row gives at least one."""


def sample_weights(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, parameter in sorted(model.named_parameters()):
        digest.update(f"{name} {parameter.dtype} {tuple(parameter.shape)}".encode())
        if parameter.numel():
            values = _plain(parameter.detach())
            # In memory order, so that flattening a transposed weight copies nothing.
            order = sorted(range(values.ndim), key=values.stride, reverse=True)
            ordered = values.permute(order)
            flat, row = ordered.reshape(-1), ordered.shape[-1] if order else 1
            # Odd, so that it does not stay in one column.
            step = max(0, min(len(flat) // _SAMPLES, row) - 1) | 1
            digest.update(flat.unsqueeze(1).view(torch.uint8)[::step].cpu().numpy().tobytes())
    return digest.hexdigest()[:32]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """vllm-ascend keeps many weights in the NZ format, which cannot be viewed as bytes."""
    if has_private_format(tensor):
        import torch_npu

        tensor = torch_npu.npu_format_cast(tensor, PLAIN_NPU_FORMATS["ND"])
    return tensor
