"""Checks that hits give the right answer, shared by the suites of several vLLM releases."""

import numpy as np
import pytest

from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.engine import device_class

BLOCK = {"llama": 128, "gemma3": 128, "qwen3next": 256, "granite": 128, "deepseek": 16}


def longest_hit(name, num_tokens):
    return (num_tokens - 1) // BLOCK[name] * BLOCK[name]


def zero_loaded_blocks(llm):
    device = device_class()

    def load_zeros(self, route, block_ids, stored, load=device.load):
        zeros = np.zeros((route.offsets + route.sizes).max(), np.uint8)
        load(self, route, block_ids, np.full_like(stored, zeros.ctypes.data))

    device.load = load_zeros


def check_pool_hit_equals_own_hit(start, node, name):
    """Check that a hit from the pool gives the same answer as a hit in the engine's own cache."""
    writer, reader = start(name), start(name)
    for seed, length in enumerate([1000, 767, 768, 769]):
        prompt = tokens(length, seed)
        assert writer.ask(prompt).cached == 0
        from_pool = reader.ask(prompt)  # first, since the writer's own hit may save what it lacked
        own_hit = writer.ask(prompt)
        assert own_hit.cached == longest_hit(name, length)
        assert from_pool == own_hit
    assert node.status()["leased_bytes"] == 0

    # The control: these comparisons would notice wrong pages.
    reader.forget()
    reader.call(zero_loaded_blocks)
    wrong = reader.ask(prompt)
    assert wrong.cached == own_hit.cached
    assert wrong.logprobs != pytest.approx(own_hit.logprobs, abs=0.05)


def check_preempted_requests_resume(start, node, name):
    """Check that preempted requests resume from the pool with unchanged answers."""
    # In fp32, so that the batch that a request runs in does not tip its tokens.
    options = {"dtype": "float32", "max_model_len": 1024, "max_num_batched_tokens": 256}
    blocks = {"llama": 14, "gemma3": 44}[name]
    engine = start(name, num_gpu_blocks_override=blocks, disable_log_stats=False, **options)
    plain = start(name, transfer=None, **options)
    prompts = [tokens(130) + tokens(100, seed + 1) for seed in range(6)]
    answers, expected = (each.ask_all(prompts, max_tokens=300) for each in (engine, plain))
    for answer, reference in zip(answers, expected, strict=True):
        assert answer.tokens == reference.tokens
        assert answer.logprobs == pytest.approx(reference.logprobs, abs=1e-3)
    metrics = engine.call(lambda llm: {m.name: getattr(m, "value", 0) for m in llm.get_metrics()})
    assert metrics["vllm:num_preemptions"] > 0
    engine.forget()
    if name == "llama":  # a window has no checkpoint where it was preempted
        assert node.count("tokens_hit") > 0
    assert node.status()["leased_bytes"] == 0


SINGLE = {}  # with its worker in its scheduler's process, as on a GPU
TP = {"tensor_parallel_size": 2, "in_process": False}
PP = {"pipeline_parallel_size": 2, "in_process": False}


def assert_close(answer, expected, within):
    """The best token's log-probability moves little even where rounding picks another token."""
    assert answer.cached == expected.cached
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=within)


def check_layouts_share_pages(start, node, name):
    """Check that a single-rank, a TP and a PP engine each load what the others saved."""
    # Ranks add up in another order, which in bf16 moves the answer. The CPU's GDN has only that.
    dtype, within = ("bfloat16", 0.12) if name == "qwen3next" else ("float32", 0.001)
    engines = [start(name, dtype=dtype, **each) for each in (SINGLE, TP, PP)]
    for seed, writer in enumerate(engines):
        # Close behind the hit, since a convolution's state lasts for three tokens.
        prompts = [tokens(514, 4 * seed + i) for i in range(4)]
        assert {writer.ask(prompt, max_tokens=1).cached for prompt in prompts} == {0}
        own_hits = [writer.ask(prompt, max_tokens=1) for prompt in prompts]
        writer.forget()
        for prompt, own_hit in zip(prompts, own_hits, strict=True):
            assert own_hit.cached == 512
            for reader in engines:
                answer = reader.ask(prompt, max_tokens=1)
                assert_close(answer, own_hit, 0 if reader is writer else within)
    eventually(lambda: node.status()["leased_bytes"] == 0)
