"""Measures the TTFT of a one-block hit on real vLLM, on models that compute a block at once.

The models are so narrow that a step's time hardly depends on its tokens, as on a GPU. One has as
many layers as a real model. The other has two, which magnifies the connector's fixed cost.

An engine with the pool and one with no connector take turns. Each gets the same prompt of one block
and one token, with its own prefix cache emptied, and the pool has that block. Both have served a
few other requests, from which the connector knows the engine's speed. A third engine loads every
hit, to show what declining saves.
"""

from contextlib import ExitStack, closing
from functools import partial

from benchmarks.hit import forget
from benchmarks.measure import Row, medians, seconds
from benchmarks.never_worse import keep_the_heap
from tests.support import models
from tests.support.nodes import Nodes, eventually
from tests.support.vllm.engine import WORKER_IN_CORE, Engine, connector

SHAPE = {"hidden_size": 64, "intermediate_size": 64}
BLOCK_TOKENS, ROUNDS = 64, 150
PROMPT = models.tokens(BLOCK_TOKENS + 1)


def first_token(llm):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    return seconds(partial(llm.generate, [{"prompt_token_ids": PROMPT}], params, use_tqdm=False))


def ttft_s(engine):
    forget(engine)
    return engine.call(first_token)


def compare(folder, num_layers):
    model = models.save(folder / "model", "llama", num_hidden_layers=num_layers, **SHAPE)
    with Nodes(folder / "pool") as nodes, ExitStack() as stack:
        nodes.serve()
        transfers = {
            "plain": None,
            "pool": connector(nodes.dir),
            "loading": connector(nodes.dir, skip_short_hits=False),
        }
        engines = {}
        for name, transfer in transfers.items():
            options = WORKER_IN_CORE | {"block_size": BLOCK_TOKENS, "dtype": "float32"}
            options |= {"max_model_len": 512, "log": folder / f"{name}.log"}
            engines[name] = stack.enter_context(closing(Engine(model, transfer, **options)))
        for name, engine in engines.items():
            engine.call(lambda llm: llm.collective_rpc(keep_the_heap))
            for number in range(3):
                engine.ask(models.tokens(300, f"{name} {number}"))
        engines["loading"].ask(PROMPT)
        forget(engines["loading"])  # this waits for the save
        times = medians(ROUNDS, **{name: partial(ttft_s, each) for name, each in engines.items()})
        eventually(lambda: nodes.count("tokens_hit") >= ROUNDS * BLOCK_TOKENS)
        num_declined = nodes.count("tokens_missed.too_short") / BLOCK_TOKENS
    ratios = {name: each / times["plain"] for name, each in times.items()}
    label = f"{num_layers} layers, one-block hit"
    yield Row(f"{label}: TTFT with no pool", times["plain"] * 1000, "ms")
    yield Row(f"{label}: TTFT", ratios["pool"], "x no pool", at_most=1.03)
    yield Row(f"{label}: declined", 100 * num_declined / (ROUNDS + 1), "%")
    yield Row(f"{label}: TTFT if it is loaded", ratios["loading"], "x no pool")


def run(folder):
    yield from compare(folder / "deep", num_layers=32)
    yield from compare(folder / "shallow", num_layers=2)
