"""One engine computes, and another, in a new process, gives the same answer from the pool."""

import pytest

from tests.support.models import tokens
from tests.support.vllm.engine import ON_GPU
from tests.support.vllm.hit_checks import (
    BLOCK,
    check_pool_hit_equals_own_hit,
    longest_hit,
    zero_loaded_blocks,
)

HYBRIDS = ["gemma3", "qwen3next", "granite"]


def assert_close(answer, expected):
    """Compare approximately, for an engine with no local hit to compare with exactly.

    Sums in bf16 depend on their order.
    """
    assert answer.tokens == expected.tokens
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=0.05)


@pytest.mark.parametrize("name", ["llama", *HYBRIDS])
def test_a_pool_hit_equals_the_engines_own_hit(start, node, name):
    check_pool_hit_equals_own_hit(start, node, name)


if ON_GPU:  # the CPU has no such cache

    def test_hits_work_with_the_extensible_cache_that_is_cudas_default(start, node):
        writer, prompt = start("llama"), tokens(1000)
        writer.ask(prompt)
        own_hit = writer.ask(prompt)
        # Start the reader last, since it sizes its cache by the memory that it finds free.
        reader = start("llama", kv_cache_memory_bytes=None)
        assert reader.call(
            lambda llm: llm.llm_engine.vllm_config.cache_config.enable_extensible_kv_cache
        )
        assert (own_hit.cached, reader.ask(prompt)) == (896, own_hit)
        reader.ask(other := tokens(1000, 1))
        own_hit = reader.ask(other)
        reader.forget()
        assert writer.ask(other) == own_hit


def test_mla_hits_although_the_engine_has_no_prefix_cache(start, node):
    writer, reader = start("deepseek"), start("deepseek")
    prompt = tokens(1000)
    cold = writer.ask(prompt)
    hit = reader.ask(prompt)
    assert (cold.cached, hit.cached) == (0, 992)
    assert_close(hit, cold)
    assert writer.ask(prompt) == hit

    reader.call(zero_loaded_blocks)
    assert reader.ask(prompt).logprobs != pytest.approx(cold.logprobs, abs=0.05)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_attention_models_hit_with_prefix_caching_off(start, node, name):
    writer, reader = start(name), start(name, enable_prefix_caching=False)
    prompt = tokens(700)
    writer.ask(prompt)
    assert reader.ask(prompt) == writer.ask(prompt)
    reader.ask(other := tokens(700, 1))
    assert writer.ask(other).cached == 640


def test_mamba_without_prefix_caching_logs_why_it_cannot_hit(start, node):
    engine = start("qwen3next", enable_prefix_caching=False)
    assert engine.ask(tokens(700)) == engine.ask(tokens(700))
    assert "only with --enable-prefix-caching" in engine.log()
    assert node.status()["pages"] == 0


@pytest.mark.parametrize("name", ["llama", *HYBRIDS])
@pytest.mark.parametrize("in_process", [True, False])
def test_a_conversation_grows_the_pool_with_what_was_generated(start, node, name, in_process):
    engines = [start(name, in_process=in_process), start(name, in_process=in_process)]
    history = tokens(490)
    answer = engines[0].ask(history, max_tokens=60)
    for turn in (1, 2):
        computed = len(history) + len(answer.tokens) - 1
        history = history + answer.tokens + tokens(200, turn)
        engines[1 - turn % 2].forget()  # which also waits for its saves
        answer = engines[turn % 2].ask(history, max_tokens=60)
        assert answer.cached == computed // BLOCK[name] * BLOCK[name]


@pytest.mark.parametrize("name", ["llama", *HYBRIDS])
def test_what_was_generated_loads_exactly(start, node, name):
    # With every boundary retained, the writer's own cache has the turn's end to compare with.
    writer, reader = start(name, prefix_cache_retention_interval=None), start(name)
    sparse_writer = start(name, settings={"cache_prefix": "sparse"})
    sparse_reader = start(name, settings={"cache_prefix": "sparse"})
    prompt = tokens(490)
    follow_up = prompt + writer.ask(prompt, max_tokens=60).tokens + tokens(20, 1)
    sparse_writer.ask(prompt, max_tokens=60)
    from_pool = [reader.ask(follow_up), sparse_reader.ask(follow_up)]
    own_hit = writer.ask(follow_up)
    assert own_hit.cached == 512
    assert from_pool == [own_hit, own_hit]


@pytest.mark.parametrize("name", HYBRIDS)
def test_the_third_question_hits_a_shared_system_prompt(start, node, name):
    engines = [start(name) for _ in range(3)]
    plain = start(name, transfer=None)
    system = tokens(600)
    prompts = [system + tokens(500, seed) for seed in (1, 2, 3)]
    answers = [engine.ask(prompt) for engine, prompt in zip(engines, prompts, strict=True)]
    assert [answer.cached for answer in answers] == [0, 0, 512]
    plain.ask(system)
    assert answers[2] == plain.ask(prompts[2])


@pytest.mark.parametrize("name", ["llama", "qwen3next", "granite"])
def test_the_pool_extends_the_engines_own_hit(start, node, name):
    writer, reader = start(name), start(name)
    prompt = tokens(1100)
    for engine in (writer, reader):
        engine.ask(prompt[:300], max_tokens=1)
    hit_before = node.count("tokens_hit")
    writer.ask(prompt)
    assert reader.ask(prompt) == writer.ask(prompt)
    assert node.count("tokens_hit") - hit_before == 1024 - 256


def test_a_window_resumes_in_mid_page_beyond_a_mid_page_hit(start, node):
    writer, reader = start("gemma3", block_size=32), start("gemma3", block_size=32)
    prompt = tokens(750)
    for engine in (writer, reader):
        engine.ask(prompt[:550], max_tokens=1)
    hit_before = node.count("tokens_hit")
    writer.ask(prompt)
    own_hit = writer.ask(prompt)
    assert own_hit.cached == 736
    assert reader.ask(prompt) == own_hit
    assert node.count("tokens_hit") - hit_before == 736 - 544


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3next"])
def test_chunked_prefill_saves_every_chunk(start, node, name):
    writer, reader = (start(name, max_num_batched_tokens=300) for _ in range(2))
    prompt = tokens(1500)
    writer.ask(prompt)
    own_hit = writer.ask(prompt)
    assert own_hit.cached == longest_hit(name, 1500)
    assert reader.ask(prompt) == own_hit


def test_producer_consumer_and_saving_consumer_each_save_only_what_their_role_allows(start, node):
    producer, consumer = start("llama", role="kv_producer"), start("llama", role="kv_consumer")
    decoder = start("llama", role="kv_consumer", settings={"save_decode_cache": "true"})
    consumer.ask(tokens(500), max_tokens=30)
    assert node.status()["pages"] == 0

    prompt = tokens(500, 1)
    producer.ask(prompt, max_tokens=1)
    producer.forget()
    assert consumer.ask(prompt, max_tokens=30).cached == 384
    assert node.status()["pages"] == 3
    answer = decoder.ask(prompt, max_tokens=30)
    assert producer.ask(prompt + answer.tokens).cached == 512


def test_prompt_logprobs_are_complete(start, node):
    engine, plain = start("llama"), start("llama", transfer=None)
    prompt = tokens(500)
    engine.ask(prompt)
    engine.forget()
    answer = engine.ask(prompt, prompt_logprobs=1)
    assert len(answer.prompt_logprobs) == 499
    assert answer == plain.ask(prompt, prompt_logprobs=1)


@pytest.mark.parametrize("pooling", ["LAST", "MEAN"])
def test_embeddings_are_the_same_as_without_a_pool(start, node, pooling):
    from vllm.config import PoolerConfig

    def embed(llm):
        (result,) = llm.embed([{"prompt_token_ids": tokens(500)}], use_tqdm=False)
        return result.num_cached_tokens, result.outputs.embedding

    options = {"runner": "pooling", "convert": "embed", "max_model_len": 2048}
    options["skip_tokenizer_init"] = False
    options["pooler_config"] = PoolerConfig(seq_pooling_type=pooling)
    engine, plain = start("llama", **options), start("llama", transfer=None, **options)
    assert engine.call(embed) == plain.call(embed)
    engine.forget()
    again = engine.call(embed)
    assert again == plain.call(embed)
    assert again[0] == (384 if pooling == "LAST" else 0)
