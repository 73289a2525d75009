"""The differences of vLLM 0.35 from the newest release."""

from collections.abc import Mapping
from math import prod
from typing import TYPE_CHECKING, ClassVar

from ascend_store.core.math import cdiv
from ascend_store.engines.installed import Needs
from ascend_store.engines.vllm.versions import interface
from ascend_store.engines.vllm.versions.interface import Ability
from ascend_store.engines.vllm.versions.newest import VllmCompat

if TYPE_CHECKING:
    import torch
    from vllm.v1.kv_cache_interface import KVCacheSpec


class Vllm035Compat(VllmCompat):
    """The release-specific operations for vLLM 0.35.

    It implements `split_states` itself, because this release's `MambaSpec` has no method that
    splits a Mamba layer's cache into its separate states.
    """

    name = "0.35"
    needs: ClassVar[Needs] = interface.SINCE_0_35
    optional: ClassVar[Mapping[Ability, Needs]] = interface.OPTIONAL_SINCE_0_35 | {
        Ability.STATES_ACROSS_TP_SIZES: (
            *interface.MAMBA_STATES,
            (f"{interface.CACHE}:MambaSpec", "state_alignment"),
        ),
    }

    def split_states(self, spec: "KVCacheSpec", pages: "torch.Tensor") -> list["torch.Tensor"]:
        states, offset = [], 0
        for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
            size = prod(shape) * dtype.itemsize
            states.append(pages[:, 0, 0, offset : offset + size].view(dtype).view(-1, *shape))
            offset += cdiv(size, spec.state_alignment) * spec.state_alignment
        return states
