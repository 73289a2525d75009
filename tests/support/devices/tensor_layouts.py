"""The ways in which engines lay out their KV cache tensors in memory."""

import itertools

import numpy as np
import torch

from ascend_store.worker.devices import portable
from ascend_store.worker.kv_cache import KVCache
from tests.support.devices.copy_plans import named

BLOCKS = 6


def vllm_layout(order, dtype=torch.bfloat16):
    """Return a layout of [layers, blocks, heads, tokens, content], stored in the given `order`."""

    def views(raw):
        shape = (2, BLOCKS, 3, 4, 8)
        stored = raw.view(dtype)[: np.prod(shape)].view([shape[dim] for dim in order])
        return list(stored.permute(*np.argsort(order).tolist()))

    return views


LAYOUTS = {
    **{
        "".join("LBHNC"[dim] for dim in (*order, 4)): vllm_layout((*order, 4))
        for order in itertools.permutations(range(4))
    },
    "fp8": vllm_layout(range(5), torch.float8_e4m3fn),
    "padded states": lambda raw: [
        raw.as_strided((BLOCKS, 1, 1, 70), (256, 70, 70, 1), at) for at in (0, 128)
    ],
    "kernel blocks": lambda raw: [
        raw.view(torch.float32).as_strided((BLOCKS * 4, 2, 5), (16, 5, 1), 3)
    ],
    "keys and values apart": lambda raw: list(
        raw[:1920].view(torch.float16).view(BLOCKS, 2, 80).unbind(1)
    ),
    "an indexer beside the cache": lambda raw: [
        raw[:960].view(torch.bfloat16).view(BLOCKS, 80),
        raw[960:1050].view(BLOCKS, 15),
    ],
    "a list of states, each in a plane of its own": lambda raw: [
        [
            raw[:360].view(torch.bfloat16).view(BLOCKS, 3, 10),
            raw[360:1896].view(torch.float32).view(BLOCKS, 4, 4, 4),
        ]
    ],
    "every other element": lambda raw: [raw.view(torch.int16)[:120].view(BLOCKS, 20)[:, ::2]],
    "one element": lambda raw: [raw.view(torch.int64)[:BLOCKS]],
}


def open_cache(tensors, kind):
    cache = KVCache([named(tensors)], [BLOCKS], copy_threads=2)
    if kind == "portable":
        cache.device = portable.PortableDevice(cache.views)
    return cache
