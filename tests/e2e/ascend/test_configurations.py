"""Test vllm-ascend's schedulers, parallel layouts, connector names and refused configurations."""

import json
import shutil
from types import SimpleNamespace

import pytest
import vllm
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

from ascend_store.engines.vllm.config_checks import check_layers
from tests.e2e.scenarios.conftest import ROUNDING, error_of
from tests.e2e.vllm.conftest import PATIENT
from tests.soak.oracle import Oracle
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.engine import DEFAULTS, connector

IS_STABLE = vllm.__version__.startswith("0.23.")


def with_options(**options):
    return {"additional_config": DEFAULTS["additional_config"] | options}


def test_pipeline_stages_give_the_right_tokens_and_share_with_tensor_ranks(start, node, model):
    """With any connector, unpatched vllm-ascend 0.23 gets only the first token right."""
    stages = start("llama", pipeline_parallel_size=2, in_process=False)
    ranks = start("llama", tensor_parallel_size=2, in_process=False)
    oracle = Oracle(model("llama"))
    for seed, (writer, reader) in enumerate([(stages, ranks), (ranks, stages)]):
        cold = writer.ask(prompt := tokens(400, seed), max_tokens=4)
        writer.forget()
        hit = reader.ask(prompt, max_tokens=4)
        assert (cold.cached, hit.cached) == (0, 384)
        assert max(error_of(oracle, prompt, answer) for answer in (cold, hit)) < ROUNDING


def test_a_model_with_sliding_windows_hits(start, node):
    """Transformers is no reference here: its window is one token shorter than vllm-ascend's."""
    engine = start("gemma3", dtype="bfloat16")
    engine.ask(prompt := tokens(520), max_tokens=1)
    own_hit = engine.ask(prompt, max_tokens=4)
    engine.forget()
    assert engine.ask(prompt, max_tokens=4) == own_hit
    eventually(lambda: node.count("tokens_hit") == 512)


def test_the_balance_scheduler_loads_what_the_old_name_saved_in_a_multiconnector(start, node):
    old = connector(node.dir, backend="none", lookup_rpc_port="0", **PATIENT)
    old |= {"kv_connector": "AscendStoreConnector"}
    old |= {"kv_connector_module_path": "ascend_store.engines.vllm"}
    parent = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    parent |= {"kv_connector_extra_config": {"connectors": [old]}}
    writer = start("llama", transfer=parent, async_scheduling=False)
    balance = {"enable_balance_scheduling": True}
    reader = start(
        "llama", **with_options(**balance if IS_STABLE else {"scheduler_config": balance})
    )
    writer.ask(prompt := tokens(300), max_tokens=1)
    own_hit = writer.ask(prompt, max_tokens=4)
    assert own_hit.cached == 256 and reader.ask(prompt, max_tokens=4) == own_hit


def test_the_recompute_scheduler_hits_and_its_dropped_requests_leave_nothing_behind(start, node):
    def overfill(llm):
        params = vllm.SamplingParams(max_tokens=12, ignore_eos=True, detokenize=False)
        prompts = [{"prompt_token_ids": tokens(250, seed)} for seed in (1, 2)]
        results = llm.generate(prompts, params, use_tqdm=False)
        side = llm.llm_engine.engine_core.engine_core.scheduler.connector._scheduler
        ends = [result.outputs[0].stop_reason for result in results]
        return ends, len(side._requests), len(side.store._requests)

    recompute = {"recompute_scheduler_enable": True}
    options = with_options(**recompute if IS_STABLE else {"scheduler_config": recompute})
    options |= {"num_gpu_blocks_override": 5, "max_model_len": 512}
    writer, reader = start("llama"), start("llama", role="kv_consumer", **options)
    writer.ask(prompt := tokens(300), max_tokens=1)
    assert reader.ask(prompt, max_tokens=4) == writer.ask(prompt, max_tokens=4)
    assert reader.call(overfill) == ([None, "recomputed"], 0, 0)
    eventually(lambda: node.status()["leased_bytes"] == 0)


@pytest.fixture
def build_config(model, nodes, tmp_path):
    """Build vLLM's config as an engine does, before it loads any weights."""

    def build_config(name="llama", quantisation=None, role="kv_both", **arguments):
        folder = shutil.copytree(model(name), tmp_path / "model", dirs_exist_ok=True)
        if quantisation is not None:
            (folder / "quant_model_description.json").write_text(json.dumps(quantisation))
        transfer = KVTransferConfig(**connector(nodes.dir, role))
        arguments = EngineArgs(str(folder), kv_transfer_config=transfer, **DEFAULTS | arguments)
        return arguments.create_engine_config()

    return build_config


@pytest.mark.parametrize("role", ["kv_both", "kv_producer", "kv_consumer"])
def test_a_c8_model_is_refused_before_its_weights_load(build_config, role):
    weights = {"model.layers.0.self_attn.k_proj.weight": "FLOAT"}
    assert build_config(quantisation=weights, role=role).quant_config is not None
    c8 = {"kv_cache_type": "C8", "model.layers.0.self_attn.k_proj.kv_cache_scale": "C8"}
    with pytest.raises(ValueError, match="a checkpoint with a C8 KV cache is refused"):
        build_config(quantisation=weights | c8, role=role)


def test_a_quantised_mla_cache_is_refused_where_only_half_of_vllm_ascend_would_use_it(build_config):
    recipe = {"fa_quant_type": "FAKQuant", "model.layers.0.self_attn.fa_k.scale": "FAKQuant"}
    options = {} if IS_STABLE else {"kv_cache_dtype": "int8"}
    build_config("deepseek", recipe, "kv_producer", **options)
    for role in ("kv_both", "kv_consumer"):
        with pytest.raises(ValueError, match=r"quantised MLA cache .* Use kv_producer"):
            build_config("deepseek", recipe, role, **options)


def test_replicas_with_experts_are_refused_the_recompute_scheduler(build_config):
    recompute = {"recompute_scheduler_enable": True}
    options = with_options(**recompute if IS_STABLE else {"scheduler_config": recompute})
    build_config("deepseek", role="kv_consumer", **options)
    with pytest.raises(ValueError, match="recompute_scheduler_enable is refused"):
        build_config("deepseek", role="kv_consumer", data_parallel_size=2, **options)


def test_a_consumer_whose_prefill_weights_mlapo_has_dropped_is_refused(build_config):
    config = build_config(role="kv_consumer")
    kernel = type("AscendMLAImpl", (SimpleNamespace,), {})(q_proj=SimpleNamespace(weight=[1]))
    config.compilation_config.static_forward_context["layer"] = SimpleNamespace(impl=kernel)
    check_layers(config)
    kernel.q_proj.weight = None
    with pytest.raises(ValueError, match=r"MLAPO is refused .* mlapo_keep_prefill_weights"):
        check_layers(config)
    # A point-to-point connector brings all of a prompt, so that engine never prefills.
    children = [{"kv_connector": "MooncakeConnectorV1"}, {"kv_connector": "AscendPoolConnector"}]
    config.kv_transfer_config.kv_connector_extra_config = {"connectors": children}
    check_layers(config)


if IS_STABLE:

    def test_a_drafter_on_pipeline_stages_is_refused_with_async_scheduling(build_config):
        drafter = {"method": "ngram_gpu", "num_speculative_tokens": 2}
        options = {"pipeline_parallel_size": 2, "role": "kv_producer"}
        build_config(speculative_config=dict(drafter), async_scheduling=False, **options)
        with pytest.raises(ValueError, match="Add --no-async-scheduling"):
            build_config(speculative_config=dict(drafter), **options)

else:

    def test_an_mxfp8_cache_is_refused_with_a_remedy(build_config):
        with pytest.raises(ValueError, match=r"mxfp8 is refused.*AscendStoreConnector"):
            build_config(kv_cache_dtype="mxfp8")
