"""Stands in for torch-npu, CANN and triton-ascend, so that vllm-ascend runs on a CPU.

Tensors are really on the device "npu", whose memory is the host's (device.cpp). torch imports this
package by itself, as it does the real one. No Python of vLLM or vllm-ascend is replaced.

    npu, streams   `torch.npu`, with streams that run late
    operators      the compiled operators, in plain torch
    triton_ascend  runs Triton kernels on the CPU

This file registers the device, and makes the other modules that vllm-ascend imports.
"""

import sys
from types import ModuleType


def _autoload():
    """Do nothing. `import torch` calls this entry point, and importing the package is enough."""


import torch  # noqa: E402

from . import npu, triton_ascend  # noqa: E402, F401
from .operators import attention, extension, gated_delta_net  # noqa: E402, F401
from .operators.attention import *  # noqa: E402, F403
from .operators.layers import *  # noqa: E402, F403
from .operators.mla import *  # noqa: E402, F403

__version__ = torch.__version__.partition("+")[0]
hifloat8, float8_e8m0fnu, float4_e2m1fn_x2 = (object() for _ in range(3))  # only ever compared


def __getattr__(name):
    if not name.startswith(("npu_", "_npu_")):
        raise AttributeError(name)
    return _absent(f"torch_npu.{name}")


def _absent(name):
    """Return a function that raises, for what vllm-ascend imports and no tested model calls."""

    def call(*args, **kwargs):
        raise NotImplementedError(f"the stand-in for the NPU has no {name}")

    return call


def _module(name, *absent, **members):
    """Make a module and its parents, with these members and with the functions that are absent."""
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = []
        parent, _, child = name.rpartition(".")
        if parent and not parent.startswith("vllm_ascend"):
            _module(parent, **{child: sys.modules[name]})
    vars(sys.modules[name]).update({each: _absent(f"{name}.{each}") for each in absent}, **members)


class _ProcessGroupHCCL:
    class Options:
        def __init__(self):
            self.hccl_config = {}


def _gloo(group, options):
    return torch.distributed.ProcessGroupGloo(
        group.store, group.group_rank, group.group_size, group.timeout
    )


torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
torch.distributed.Backend.register_backend("hccl", _gloo, extended_api=True, devices=["npu", "cpu"])
torch.distributed.is_hccl_available = lambda: True

# PyPI's torchvision is a CUDA build. Beside torch for the CPU, it imports once these are declared.
_vision = torch.library.Library("torchvision", "FRAGMENT")
for _name in ("nms", "qnms"):
    _vision.define(f"{_name}(Tensor boxes, Tensor scores, float threshold) -> Tensor")

_module("torch_npu._C._distributed_c10d", ProcessGroupHCCL=_ProcessGroupHCCL)
_module("torch_npu._C", "_NPUTaskGroupHandle", _weak_ref_tensor=lambda tensor: tensor)
_module("torch_npu._inductor")
_module("torch_npu.atb", npu_paged_cache_load=attention.npu_paged_cache_load)
_module("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=lambda: None)
_module("torch_npu.profiler", "dynamic_profile")
_module("acl.rt", "memcpy")
_module(
    "fla_npu.ops.ascendc",
    "chunk_kda_fwd",
    "recurrent_kda",
    causal_conv1d_fn=gated_delta_net.causal_conv1d_fn,
    causal_conv1d_update=gated_delta_net.causal_conv1d_update,
    chunk_gated_delta_rule_fwd=gated_delta_net.chunk_gated_delta_rule_fwd,
    recurrent_gated_delta_rule=gated_delta_net.recurrent_gated_delta_rule,
)
_module(
    "vllm_ascend.vllm_ascend_C", "init_module", "python_create_and_map", "python_unmap_and_release"
)
_module("triton.language.extra.cann.extension", "insert_slice", "extract_slice", "get_element")
