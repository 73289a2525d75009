"""usage: python -m benchmarks.agents [--blocks N] [--requests N] TRACE

Measures the mean TTFT of two real engines under a trace's load, with the pool and with vLLM's
MooncakeStoreConnector.

The requests run one at a time, and alternate between the engines. Prompts and answers are scaled
down alike, from 512 tokens to 8. Every engine really generates each answer, and ends it as the
trace says: a tool call ends with the tokenizer's `</tool_call>`. Only the first token is timed.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np

from ascend_store.core.math import cdiv
from ascend_store.features.capacity import trace_file
from benchmarks.hit import PEER, engines
from benchmarks.measure import Row
from tests.support import models
from tests.support.nodes import Nodes
from tests.support.vllm.answers import scripted
from tests.support.vllm.engine import ENVIRONMENT, connector

BLOCK_TOKENS = 8
"""The number of tokens that stand for each of the trace's blocks."""
MAX_TOKENS = 14 * 1024
"""The longest prompt and answer."""
MAX_ANSWER_TOKENS = 64
MODEL = {"num_key_value_heads": 4, "head_dim": 64, "max_position_embeddings": MAX_TOKENS}
TOKEN_BYTES = 4 * 2 * 4 * 64 * 2
"""The KV bytes of a token: 4 layers, K and V, 4 heads, and 64 numbers of two bytes."""
LEASE_MS = 1000
"""Mooncake evicts nothing under a lease, so the lease is shortened as the trace's time is."""


def prompt_of(entry):
    blocks = (models.tokens(BLOCK_TOKENS, block) for block in entry.hash_ids.tolist())
    return list(itertools.chain.from_iterable(blocks))[: MAX_TOKENS - MAX_ANSWER_TOKENS - 1]


def answer_of(entry):
    """Return the scaled-down length of a request's answer, and its finish reason.

    The agent trace leaves out the finish reason of some of its tool calls.
    """
    num_tokens, finish_reason = entry.answer or (1, "length")
    scaled = cdiv(num_tokens * BLOCK_TOKENS, entry.blocks.num_tokens)
    return min(max(scaled, 1), MAX_ANSWER_TOKENS), str(finish_reason) or "tool_calls"


def first_token(llm, prompt, answer):
    """Run a request to its end. Return its TTFT in seconds, and how many of its tokens hit."""
    engine, params = llm.llm_engine, scripted(*answer)
    started, seconds = time.perf_counter(), None
    engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt}, params)
    while engine.has_unfinished_requests():
        for result in engine.step():
            if seconds is None and result.outputs[0].token_ids:
                seconds = time.perf_counter() - started
    assert len(result.outputs[0].token_ids) == answer[0]
    return seconds, result.num_cached_tokens


def run(folder, entries, num_blocks):
    pool_bytes = num_blocks * BLOCK_TOKENS * TOKEN_BYTES
    model = models.save(folder / "model", "llama", **MODEL)
    options = {"model": model, "in_process": True, "max_model_len": MAX_TOKENS}
    options["skip_tokenizer_init"] = False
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
            engine.call(first_token, models.tokens(100, -1), (2, "stop"))
        sums, num_tokens = {name: np.zeros(2) for name in pairs}, 0
        for turn, entry in enumerate(entries):
            prompt, answer = prompt_of(entry), answer_of(entry)
            num_tokens += len(prompt)
            for name, pair in pairs.items():
                sums[name] += pair[turn % 2].call(first_token, prompt, answer)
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
