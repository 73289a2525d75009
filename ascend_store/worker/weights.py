"""A digest of a model's weights as they are in memory now."""

import hashlib

import torch

_SAMPLES = 4096
"""Elements of each parameter. A smaller parameter is read whole."""


def sample_weights(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, parameter in sorted(model.named_parameters()):
        digest.update(f"{name} {parameter.dtype} {tuple(parameter.shape)}".encode())
        if parameter.numel():
            # In memory order, so that flattening a transposed weight copies nothing.
            order = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
            flat = parameter.detach().permute(order).reshape(-1)
            step = len(flat) // _SAMPLES | 1  # odd, so that it does not stay in one column
            digest.update(flat.unsqueeze(1).view(torch.uint8)[::step].cpu().numpy().tobytes())
    return digest.hexdigest()[:32]
