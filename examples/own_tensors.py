"""Keep KV tensors of your own in the pool. Run it twice: the second run loads the first's."""

import torch

from ascend_store import Group, Kind, Store

tokens = list(range(1000))
layers = [torch.zeros(64, 2, 16, 8, 64) for _ in range(4)]  # 64 blocks of 16 tokens each

with Store({"name": "example", "weights": "v1"}, [Group(Kind.FULL, block_size=16)]) as store:
    num_loaded = store.load(tokens, [layers])
    print(f"loaded {num_loaded} of {len(tokens)} tokens")
    for layer in layers:
        layer[num_loaded // 16 :].normal_()  # here a model would compute the rest
    store.save(tokens, [layers])
