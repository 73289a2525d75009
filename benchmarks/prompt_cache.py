"""Measures Transformers' `PromptCache` through a real node, against cloning the cache's tensors.

The model has the KV cache of Llama-3.1-8B. Every save is of a new prompt, and every restore is of
a prompt that the other `PromptCache` saved.
"""

import itertools

import torch

from ascend_store.engines.transformers import PromptCache
from benchmarks.measure import Row, medians, seconds
from tests.support import models
from tests.support.nodes import Nodes, eventually

MEMORY_BYTES = 2 << 30


def compare(writer, reader, num_tokens):
    prompt, serial_numbers = models.tokens(num_tokens + 1), itertools.count()
    cache = writer.restore(prompt[:1])
    for layer in range(models.WIDE["num_hidden_layers"]):
        cache.update(*torch.ones(2, 1, 8, num_tokens, 128, dtype=torch.bfloat16), layer)

    def clone():
        return [(layer.keys.clone(), layer.values.clone()) for layer in cache.layers]

    def save():
        prompt[0] = next(serial_numbers)
        assert writer.save(prompt, cache)

    def restore():
        assert reader.restore(prompt).get_seq_length() == num_tokens

    return medians(
        11,
        clone=lambda: seconds(clone),
        save=lambda: seconds(save),
        restore=lambda: seconds(restore),
    )


def run(folder):
    torch.set_num_threads(1)
    model = models.build("llama", **models.WIDE).to(torch.bfloat16)
    with Nodes(folder) as nodes:
        nodes.serve(memory=str(MEMORY_BYTES))
        eventually(lambda: nodes.status()["resident_bytes"] == MEMORY_BYTES)
        with (
            PromptCache(model, dir=nodes.dir) as writer,
            PromptCache(model, dir=nodes.dir) as reader,
        ):
            for num_tokens in (96, 3008):
                times = compare(writer, reader, num_tokens)
                yield Row(f"one clone, {num_tokens:,} tokens", times["clone"] * 1000, "ms")
                for call in ("save", "restore"):
                    name = f"PromptCache.{call}, {num_tokens:,} tokens"
                    yield Row(name, times[call] / times["clone"], "x clone")
