"""Store your own KV cache tensors in the pool, through the Python API.

Run this script twice. The second run loads the tokens that the first run saved.
"""

import torch

from ascend_store import Group, Kind, Store

tokens = list(range(1000))
layers = [torch.zeros(64, 2, 16, 8, 64) for _ in range(4)]  # 64 blocks of 16 tokens each

with Store({"name": "example", "weights": "v1"}, [Group(Kind.FULL, block_size=16)]) as store:
    num_loaded = store.load(tokens, [layers])
    print(f"loaded {num_loaded} of {len(tokens)} tokens")
    for layer in layers:
        layer[num_loaded // 16 :].normal_()  # a real model would compute the remaining blocks
    store.save(tokens, [layers])
