"""Measures a pool hit on hybrid models on real vLLM, against a hit in the engine's own cache.

The models are tiny, so the ratio shows the connector's fixed costs at their largest.
"""

from contextlib import closing

from benchmarks.hit import forget
from benchmarks.measure import Row, medians, seconds
from tests.support import models
from tests.support.nodes import Nodes
from tests.support.vllm.engine import WORKER_IN_CORE, Engine, connector

MODELS = {"llama": "full attention", "gemma3": "sliding window", "qwen3next": "linear attention"}


def first_token(llm, prompt):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    results = []

    def generate():
        results.extend(llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False))

    return seconds(generate), results[0].num_cached_tokens


def compare(engine, prompt):
    def hit(is_from_pool):
        if is_from_pool:
            forget(engine)
        elapsed_s, num_cached = engine.call(first_token, prompt)
        assert num_cached == len(prompt) - 1, num_cached
        return elapsed_s

    engine.call(first_token, prompt)
    return medians(21, pool=lambda: hit(True), own=lambda: hit(False))


def run(folder):
    with Nodes(folder / "pool") as nodes:
        nodes.serve(memory="512MiB")
        for name, kind in MODELS.items():
            model = models.save(folder / name, name)
            options = {"log": folder / f"{name}.log", "max_model_len": 8192, **WORKER_IN_CORE}
            with closing(Engine(model, connector(nodes.dir), **options)) as engine:
                for num_tokens in (1024, 7168):
                    times = compare(engine, models.tokens(num_tokens + 1, seed=num_tokens))
                    row = f"TTFT of a hit, {kind}, {num_tokens:,} tokens"
                    yield Row(row, times["pool"] / times["own"], "x its own hit")
                    yield Row("  which adds", (times["pool"] - times["own"]) * 1000, "ms")
