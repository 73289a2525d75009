"""Real engines of different TP and PP sizes answer from each other's pages."""

import pytest

from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.utils.allocator import rounded
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.engine import connector, need_gpus
from tests.support.vllm.hit_checks import SINGLE, TP, assert_close, check_layouts_share_pages
from tests.support.vllm.server import Server
from tests.support.vllm.stand_in import full, mamba


@pytest.mark.parametrize("name", ["llama", "gemma3", "granite", "qwen3next"])
def test_each_layout_reads_what_each_wrote(start, node, name):
    check_layouts_share_pages(start, node, name)


def test_each_layer_is_stored_once_for_each_of_its_own_heads(start, node):
    """At TP 2 a rank has one KV head of each layer, and only the full layers' are replicas."""
    options = {"dtype": "float32", "disable_hybrid_kv_cache_manager": True}
    split, single = (start("gemma4", **options | each) for each in (TP, SINGLE))
    split.ask(prompt := tokens(514))
    own_hit = split.ask(prompt)
    split.forget()
    assert (own_hit.cached, split.ask(prompt)) == (512, own_hit)
    assert_close(single.ask(prompt), own_hit, within=0.001)


def test_mla_is_stored_once_however_many_ranks_hold_it(start, node):
    split, single = start("deepseek", **TP), start("deepseek")
    prompt = tokens(1030)
    split.ask(prompt, max_tokens=1)
    page_bytes = 2 * 128 * (512 + 64) * 2 + HEADER_BYTES
    eventually(lambda: node.status()["pages"] == 8)
    assert node.status()["used_bytes"] == 8 * rounded(page_bytes)
    own_layout = split.ask(prompt, max_tokens=1)
    assert own_layout.cached == 1024
    assert_close(single.ask(prompt, max_tokens=1), own_layout, within=0.12)


def test_data_parallel_replicas_share(nodes, model, tmp_path):
    need_gpus(2)
    nodes.serve()
    transfer = connector(nodes.dir, lookup_timeout=10)
    env = {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}  # one NUMA node
    with Server(model("llama"), transfer, tmp_path / "log", "-dp", "2", **env) as server:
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
    """The CPU has no kernels for context parallelism, so the workers are stand-ins."""
    writer, reader = (stand_in(groups, ranks=4, **context) for _ in range(2))
    assert [engine.ask(tokens(650)).cached for engine in (writer, reader)] == [0, 640]
    assert stand_in(groups, ranks=4).ask(tokens(650)).cached == 0
    eventually(lambda: node.count("tokens_missed.needs_same_cp_size") == 640)
