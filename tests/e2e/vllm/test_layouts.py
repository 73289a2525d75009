"""Real engines of different TP and PP sizes answer from each other's pages."""

import pytest

from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.node.allocator import rounded
from tests.e2e.vllm.engine import connector
from tests.e2e.vllm.server import Server
from tests.e2e.vllm.stand_in import full, mamba
from tests.models import tokens
from tests.nodes import eventually

SINGLE, TP, PP = {}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
# Ranks add up in another order. In bf16 that alone moves the answer, and could hide a wrong head.
EXACT = {"dtype": "float32", "in_process": False}


def assert_close(answer, expected, within=1e-3):
    assert (answer.cached, answer.tokens) == (expected.cached, expected.tokens)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=within)


@pytest.mark.parametrize(
    ("name", "block_size", "hit"),
    [("llama", 128, 896), ("gemma3", 128, 896), ("qwen3next", 256, 768), ("granite", 128, 896)],
)
def test_w10_each_layout_reads_what_each_wrote(start, node, name, block_size, hit):
    engines = [start(name, block_size=block_size, **EXACT | each) for each in (SINGLE, TP, PP)]
    for seed, writer in enumerate(engines):
        prompt = tokens(1000, seed)
        assert writer.ask(prompt).cached == 0
        own_hit = writer.ask(prompt)
        assert own_hit.cached == hit
        writer.forget()
        assert writer.ask(prompt) == own_hit
        for reader in set(engines) - {writer}:
            assert_close(reader.ask(prompt), own_hit)
    eventually(lambda: node.status()["leased_bytes"] == 0)


def test_a_hybrid_whose_blocks_follow_its_tp_size_names_the_cure(start, node):
    engines = [start("qwen3next", **EXACT | each) for each in (SINGLE, TP)]
    sizes = [
        e.call(lambda llm: llm.llm_engine.vllm_config.cache_config.block_size) for e in engines
    ]
    print(sizes)
    assert [engine.ask(tokens(1000)).cached for engine in engines] == [0, 0]
    eventually(lambda: node.count("tokens_missed.needs_same_block_size"))


def test_mla_is_stored_once_however_many_ranks_hold_it(start, node):
    split, single = start("deepseek", in_process=False, **TP), start("deepseek")
    prompt = tokens(1025)
    split.ask(prompt, max_tokens=1)
    page_bytes = 2 * 128 * (512 + 64) * 2 + HEADER_BYTES
    eventually(lambda: node.status()["pages"] == 8)
    assert node.status()["used_bytes"] == 8 * rounded(page_bytes)
    own = split.ask(prompt, max_tokens=1)
    assert own.cached == 1024
    assert_close(single.ask(prompt, max_tokens=1), own, within=0.05)


def test_data_parallel_replicas_share(nodes, model, tmp_path):
    nodes.serve()
    transfer = connector(nodes.dir, lookup_timeout=10)
    with Server(model("llama"), transfer, tmp_path / "log", "--data-parallel-size", "2") as server:
        server.wait_until_up()
        cold = server.complete(tokens(1000), headers={"X-data-parallel-rank": "0"})
        eventually(lambda: nodes.status()["pages"] == 7)
        hit = server.complete(tokens(1000), headers={"X-data-parallel-rank": "1"})
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in (cold, hit)] == [0, 896]
    eventually(lambda: nodes.count("tokens_hit") == 896)


@pytest.mark.parametrize("groups", [[full()], [full(), mamba(64)]], ids=["dense", "hybrid"])
@pytest.mark.parametrize("context", [{"dcp": 2}, {"pcp": 2}, {"dcp": 2, "pcp": 2}], ids=str)
def test_context_parallel_engines_share_if_their_settings_are_equal(
    stand_in, node, groups, context
):
    """The CPU has no kernels for either kind, so the workers are stand-ins."""
    writer, reader = (stand_in(groups, ranks=4, **context) for _ in range(2))
    assert [engine.ask(tokens(650)).cached for engine in (writer, reader)] == [0, 640]
    assert stand_in(groups, ranks=4).ask(tokens(650)).cached == 0
    eventually(lambda: node.count("tokens_missed.needs_same_cp_size") == 640)
