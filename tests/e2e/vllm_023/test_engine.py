"""Test real vLLM 0.23. Tests that suit both versions are shared with the newest version's suite."""

import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.e2e.vllm.conftest import PATIENT
from tests.support import models
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.engine import connector
from tests.support.vllm.hit_checks import (
    check_pool_hit_equals_own_hit,
    check_preempted_requests_resume,
)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_pool_hit_equals_the_engines_own_hit(start, node, name):
    check_pool_hit_equals_own_hit(start, node, name)


def test_requests_are_preempted_and_come_back_through_the_pool(start, node):
    check_preempted_requests_resume(start, node, "llama")


def fail_loads(worker, rank, count):
    """Make the next loads on that rank copy all their blocks but one."""
    from ascend_store.worker.devices.cpu import CpuDevice

    failures = [OSError("an injected fault")] * count

    def load(self, route, block_ids, addresses, load=CpuDevice.load):
        if not failures:
            return load(self, route, block_ids, addresses)
        load(self, route, block_ids[1:], addresses[1:])
        raise failures.pop()

    if worker.rank == rank:
        CpuDevice.load = load


def test_a_model_of_windows_alone_hits_and_recomputes_a_failed_load(start, node, tmp_path):
    folder = models.save(tmp_path / "windows", "gemma3", layer_types=["sliding_attention"] * 4)
    engine = start(folder)
    cold, own_hit = engine.ask(tokens(1000)), engine.ask(tokens(1000))
    engine.forget()
    assert engine.ask(tokens(1000)) == own_hit
    assert node.count("tokens_hit") == 896
    assert node.status()["pages"] == 1  # a checkpoint

    engine.forget()
    engine.call(lambda llm: llm.collective_rpc(fail_loads, args=(0, 1)))
    assert engine.ask(tokens(1000)) == cold
    assert node.count("tokens_missed.copy_failed") == 896


def test_layouts_share_and_a_failure_on_one_rank_is_recomputed(start, node):
    options = {"dtype": "float32", "in_process": False, "disable_log_stats": False}
    layouts = [{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}]
    engines = [start("gemma3", **options, **layout) for layout in layouts]
    for seed, writer in enumerate(engines):
        # Its turn ends inside a page, so the last save is left to an engine with no request.
        prompt = tokens(500, seed)
        prompt += writer.ask(prompt, max_tokens=20).tokens
        eventually(lambda: node.status()["pages"] == 4 * (seed + 1))  # noqa: B023
        own_hit = writer.ask(prompt, max_tokens=1)
        writer.forget()
        for reader in engines:
            answer = reader.ask(prompt, max_tokens=1)
            assert answer.cached == own_hit.cached == 512
            assert answer.logprobs == pytest.approx(own_hit.logprobs, abs=0.001)

    split = engines[1]
    cold = split.ask(tokens(1000, 9))
    split.forget()
    split.call(lambda llm: llm.collective_rpc(fail_loads, args=(1, 1)))
    assert split.ask(tokens(1000, 9)) == cold

    def counts(llm):
        ours = [metric for metric in llm.get_metrics() if "ascend_store" in metric.name]
        return {m.labels.get("reason") or m.labels["tier"]: m.value for m in ours if m.value}

    assert split.call(counts) == {"memory": 3 * 512, "not_stored": 384 + 896, "copy_failed": 896}
    eventually(lambda: node.status()["leased_bytes"] == 0)


def test_a_drafters_block_is_keyed_by_the_block_after_it(start, node, tmp_path):
    folder = models.save(tmp_path / "eagle", "llama", 1, num_hidden_layers=1)
    file = tmp_path / "eagle" / "model.safetensors"
    weights = {name.removeprefix("model."): value for name, value in load_file(file).items()}
    del (
        weights["lm_head.weight"],
        weights["norm.weight"],
        weights["layers.0.input_layernorm.weight"],
    )
    save_file(weights | {"fc.weight": torch.randn(128, 256) / 16}, file)
    drafter = {"method": "eagle", "model": folder, "num_speculative_tokens": 2}
    engine = start("llama", speculative_config=drafter)
    engine.ask(prompt := tokens(700))
    own_hit = engine.ask(prompt)
    engine.forget()
    assert own_hit.cached == 512
    assert engine.ask(prompt) == own_hit
    engine.forget()
    # The drafter's KV for token 511 depends on token 512.
    assert engine.ask(prompt[:512] + tokens(200, 1)).cached == 384


def add(llm, name, prompt, **options):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, detokenize=False)
    return llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, params, **options)


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def run(llm):
    """Step until all requests end, and check that no block is still in use.

    Return each request's cached tokens and finish reason, by request id.
    """
    ended, scheduler = {}, scheduler_of(llm)
    for _ in range(20_000):
        if not scheduler.has_requests():
            assert scheduler.kv_cache_manager.usage == 0
            return ended
        for result in llm.llm_engine.step():
            output = result.outputs[0]
            ended[result.request_id] = (result.num_cached_tokens, output.finish_reason)
    raise AssertionError(f"the engine is stuck: {[r.status for r in scheduler.requests.values()]}")


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_a_failed_load_does_not_block_the_load_behind_it(start, node, policy):
    def race(llm):
        llm.collective_rpc(fail_loads, args=(0, 1))
        add(llm, "first", tokens(1000))
        add(llm, "second", tokens(700, 1))
        return run(llm)

    # Either request fits alone, but the two do not fit together.
    engine = start(
        "llama", num_gpu_blocks_override=12, max_model_len=1024, scheduling_policy=policy
    )
    engine.ask_all([tokens(1000), tokens(700, 1)])
    engine.forget()
    assert engine.call(race) == {"first": (0, "length"), "second": (640, "length")}


def interrupt_a_load(llm, how):
    from ascend_store.worker.devices.cpu import CpuDevice

    opened, load, scheduler = threading.Event(), CpuDevice.load, scheduler_of(llm)

    def held_back(*args):
        assert opened.wait(60)
        load(*args)

    CpuDevice.load = held_back
    name = add(llm, "r", tokens(700))
    while scheduler.requests[name].status.name != "WAITING_FOR_REMOTE_KVS":
        llm.llm_engine.step()
    threading.Timer(0.1, opened.set).start()
    if how == "abort":
        llm.llm_engine.abort_request(["r"])
    elif how == "reset":
        assert llm.reset_prefix_cache(reset_running_requests=True)
    else:
        llm.sleep(mode="keep")
        llm.wake_up()
    ended = run(llm)
    CpuDevice.load = load
    return ended


def test_hits_stay_right_across_aborts_resets_sleep_and_new_weights(start, node, model):
    engine, updated = start("llama"), start(model("llama", 1))
    engine.ask(tokens(700))
    own_hit = engine.ask(tokens(700))
    for how in ("abort", "reset", "sleep"):
        engine.forget()
        expected = {} if how == "abort" else {"r": (640, "length")}
        assert engine.call(interrupt_a_load, how) == expected
        assert engine.ask(tokens(700)) == own_hit

    engine.forget()
    scored = engine.ask(tokens(700), prompt_logprobs=1)
    assert (scored.cached, len(scored.prompt_logprobs)) == (0, 699)

    weights = {"weights_path": model("llama", 1)}
    engine.call(lambda llm: llm.collective_rpc("reload_weights", kwargs=weights))
    engine.forget()
    assert engine.ask(tokens(700)) == updated.ask(tokens(700))
    assert "this vLLM has no weight versions" in engine.log()
    eventually(lambda: node.status()["leased_bytes"] == 0)


def test_lora_adapters_with_the_same_name_are_distinguished(start, node, tmp_path):
    engine, loras = start("llama", enable_lora=True, max_lora_rank=8), []
    for number in (1, 2):
        models.write_adapter(tmp_path / str(number), number)
        loras.append(LoRARequest("tuned", number, str(tmp_path / str(number))))
    engine.ask(tokens(300), lora=loras[0])
    own_hit = engine.ask(tokens(300), lora=loras[0])
    # vLLM's own cache identifies an adapter only by name, so this reuses the first adapter's KV.
    assert engine.ask(tokens(600), lora=loras[1]).cached == 256
    engine.forget()
    assert engine.ask(tokens(600), lora=loras[1]).cached == 0
    engine.forget()
    assert engine.ask(tokens(300), lora=loras[0]) == own_hit


def test_a_multiconnectors_children_hit_and_recompute_their_failed_loads(start, node):
    def fail(llm):
        llm.collective_rpc(fail_loads, args=(0, 1))
        add(llm, "r", tokens(700))
        return run(llm)["r"][1]

    def hits(llm):
        return [m.value for m in llm.get_metrics() if m.labels.get("tier") == "memory"]

    children = [connector(node.dir, **PATIENT, cache_prefix=prefix) for prefix in "ab"]
    parent = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    parent["kv_connector_extra_config"] = {"connectors": children}
    engine = start("gemma3", transfer=parent, disable_log_stats=False)
    engine.ask(tokens(700))
    own_hit = engine.ask(tokens(700))
    assert node.status()["pages"] == 2 * 5
    engine.forget()
    assert engine.ask(tokens(700)) == own_hit
    assert engine.call(hits) == [640]
    engine.forget()
    assert engine.call(fail) == "length"
    eventually(lambda: node.status()["leased_bytes"] == 0)


def test_engines_share_without_a_hash_seed_and_with_those_that_set_it_to_zero(start, node):
    engines = [start("llama", env={"PYTHONHASHSEED": seed}) for seed in (None, None, "0")]
    assert [engine.ask(tokens(300)).cached for engine in engines] == [0, 256, 256]


def test_a_weak_hash_keeps_its_secret_seed_and_the_engine_warns(start, node):
    options = {"env": {"PYTHONHASHSEED": None}, "prefix_caching_hash_algo": "xxhash"}
    engines = [start("llama", **options) for _ in range(2)]
    assert [engine.ask(tokens(300)).cached for engine in engines] == [0, 0]
    assert "set PYTHONHASHSEED" in engines[0].log()
    engines[0].forget()
    assert engines[0].ask(tokens(300)).cached == 256
