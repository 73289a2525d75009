"""Measures `Store.save` and `Store.load` through a real node, against one copy of the tensors.

Every save is of a new prompt, to a node whose memory is full. Another `Store` then loads it, so
neither has hashed the prompt before. The reference is `Tensor.copy_` of each tensor to another, on
one thread.
"""

import itertools
from functools import partial

import numpy as np
import torch

from ascend_store import Group, Kind, Store
from benchmarks.measure import Row, medians, seconds
from tests.support.nodes import Nodes, eventually

BLOCK_SIZE = 16
GROUPS = [Group(Kind.FULL, BLOCK_SIZE)]
CASES = {  # The number of tokens, and of tensors, and the bytes that a token takes in each tensor.
    "256 tokens in 8 MiB": (256, 32, 1024),
    "128k tokens in 64 MiB": (128 << 10, 2, 256),
    "4,000 tokens in 188 MiB": (4000, 48, 1024),
}
MEMORY_BYTES = 1 << 30


def compare(writer, reader, num_tokens, num_tensors, token_bytes):
    shape = (num_tokens // BLOCK_SIZE, BLOCK_SIZE, token_bytes)
    sources, targets = (
        [torch.ones(shape, dtype=torch.uint8) for _ in range(num_tensors)] for _ in range(2)
    )
    tokens, first_tokens = np.arange(num_tokens + 1), itertools.count()

    def copy():
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)

    def save():
        tokens[0] = next(first_tokens)
        assert writer.save(tokens[:-1], [sources])

    def load():
        assert reader.load(tokens, [targets]) == num_tokens

    for _ in range(2 * MEMORY_BYTES // (num_tokens * num_tensors * token_bytes)):
        save()
    return medians(
        41, copy=lambda: seconds(copy), save=lambda: seconds(save), load=lambda: seconds(load)
    )


def run(folder):
    torch.set_num_threads(1)
    with Nodes(folder) as nodes:
        nodes.serve(memory=str(MEMORY_BYTES))
        eventually(lambda: nodes.status()["resident_bytes"] == MEMORY_BYTES)
        for name, case in CASES.items():
            new_store = partial(
                Store, {"name": name}, [Group(Kind.FULL, BLOCK_SIZE)], dir=nodes.dir
            )
            with new_store() as writer, new_store() as reader:
                times = compare(writer, reader, *case)
            yield Row(f"one copy, {name}", times["copy"] * 1000, "ms")
            for call in ("save", "load"):
                yield Row(f"Store.{call}, {name}", times[call] / times["copy"], "x copy", at_most=2)
