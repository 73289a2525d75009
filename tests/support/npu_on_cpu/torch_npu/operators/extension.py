"""The operators of vllm-ascend's compiled extension, which it calls as `torch.ops._C_ascend`."""

import torch

from .layers import npu_add_rms_norm, npu_rms_norm

_library = torch.library.Library("_C_ascend", "FRAGMENT")


def _operator(schema):
    """Register the decorated function under its own name, with this schema."""

    def register(function):
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, "CompositeExplicitAutograd")

    return register


# vllm-ascend registers meta kernels for these as it loads its extension, so they must exist.
for _name in ("get_masked_input_and_mask", "bgmv_expand", "sgmv_expand"):
    _library.define(f"{_name}(Tensor x) -> Tensor")


@_operator("(str text) -> ()")
def device_print(text):
    print(text)


@_operator("(Tensor tensor) -> ()")
def device_print_tensor(tensor):
    print(tensor)


@_operator(
    "(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta, float epsilon) -> (Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_bias(x1, x2, gamma, beta, epsilon):
    normed, scale, total = npu_add_rms_norm(x1, x2, gamma, epsilon)
    return normed if beta is None else normed + beta, scale, total


@_operator("(Tensor x, Tensor gamma, float epsilon) -> (Tensor, Tensor)")
def npu_gemma_rms_norm(x, gamma, epsilon):
    return npu_rms_norm(x, 1 + gamma, epsilon)
