"""usage: python -m benchmarks.agents [--blocks N] [--requests N] TRACE

Measures the mean TTFT of two real engines under a trace's load, with the pool and with vLLM's
MooncakeStoreConnector.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from ascend_store.features.capacity import trace_file
from benchmarks.hit import PEER, engines
from benchmarks.measure import Row
from tests.support import models
from tests.support.nodes import Nodes
from tests.support.vllm.engine import ENVIRONMENT, connector

BLOCK_TOKENS = 8
"""The number of tokens that stand for each of the trace's blocks."""
MAX_TOKENS = 14 * 1024
MODEL = {"num_key_value_heads": 4, "head_dim": 64, "max_position_embeddings": MAX_TOKENS}
TOKEN_BYTES = 4 * 2 * 4 * 64 * 2
"""The KV bytes of a token: 4 layers, K and V, 4 heads, and 64 numbers of two bytes."""
LEASE_MS = 1000
"""Mooncake evicts nothing under a lease, so the lease is shortened as the trace's time is."""


def prompt_of(entry):
    blocks = (models.tokens(BLOCK_TOKENS, block) for block in entry.hash_ids.tolist())
    return list(itertools.chain.from_iterable(blocks))[: MAX_TOKENS - 1]


def first_token(llm, prompt):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    started = time.perf_counter()
    (result,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
    return time.perf_counter() - started, result.num_cached_tokens


def run(folder, entries, num_blocks):
    pool_bytes = num_blocks * BLOCK_TOKENS * TOKEN_BYTES
    model = models.save(folder / "model", "llama", **MODEL)
    options = {"model": model, "in_process": True, "max_model_len": MAX_TOKENS}
    options["kv_cache_memory_bytes"] = (MAX_TOKENS + 256) * TOKEN_BYTES
    flags = [f"--default_kv_lease_ttl={LEASE_MS}"]
    with (
        Nodes(folder / "pool") as nodes,
        engines(folder, 0, pool_bytes // 2, flags) as (_, start),
    ):
        nodes.serve(memory=str(pool_bytes))
        pairs = {
            name: [start(f"{name} {i}", transfer, **options) for i in range(2)]
            for name, transfer in (
                ("ascend_store", connector(nodes.dir)),
                (PEER["kv_connector"], PEER),
            )
        }
        for engine in itertools.chain(*pairs.values()):
            engine.call(first_token, models.tokens(100, -1))
        sums, num_tokens = {name: np.zeros(2) for name in pairs}, 0
        for turn, prompt in enumerate(map(prompt_of, entries)):
            num_tokens += len(prompt)
            for name, pair in pairs.items():
                sums[name] += pair[turn % 2].call(first_token, prompt)
    for name, (seconds, cached) in sums.items():
        yield Row(f"{name}: tokens hit", 100 * cached / num_tokens, "%")
        yield Row(f"{name}: mean time to first token", 1000 * seconds / len(entries), "ms")
    ratio = sums["ascend_store"][0] / sums[PEER["kv_connector"]][0]
    yield Row("mean time to first token", ratio, "x the peer", at_most=0.7)


def main():
    parser = argparse.ArgumentParser(usage=__doc__.splitlines()[0].removeprefix("usage: "))
    parser.add_argument("--blocks", type=int, default=5000, help="the pool, in the trace's blocks")
    parser.add_argument("--requests", type=int, default=1500, help="from the trace's middle")
    parser.add_argument("trace")
    given = parser.parse_args()
    os.environ.update(ENVIRONMENT, VLLM_LOGGING_LEVEL="ERROR")
    entries = trace_file.read(given.trace)
    entries = entries[max(0, len(entries) - given.requests) // 2 :][: given.requests]
    with tempfile.TemporaryDirectory() as folder:
        rows = list(run(Path(folder), entries, given.blocks))
    print(*rows, sep="\n")
    sys.exit(not all(row.met for row in rows))


if __name__ == "__main__":
    main()
