"""Test vllm-ascend's connector names and roles, use in a MultiConnector, and vLLM's stats.

tests/e2e/backends/test_prefill_decode.py has a real point-to-point connector beside ours.
"""

import json
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from ascend_store.engines import vllm as plugin
from ascend_store.engines.vllm import scheduler
from ascend_store.engines.vllm.identity.namespace_fields import layer_fields
from tests.e2e.vllm.conftest import PATIENT
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.ascend_ranks import attention
from tests.support.vllm.engine import connector
from tests.support.vllm.multi_connector import Greeting, Sibling, multi
from tests.support.vllm.server import Server
from tests.support.vllm.stand_in import full, mamba, window

HITS = "vllm:ascend_store_tokens_hit_total"
MISSES = "vllm:ascend_store_tokens_missed_total"


def old(nodes, role="kv_both", name="AscendStoreConnector", **keys):
    named = {"kv_connector": name, "kv_connector_module_path": "ascend_store.engines.vllm"}
    return connector(nodes.dir, role, **PATIENT | {"backend": "none"} | keys) | named


def sibling(role="kv_both"):
    return {"kv_connector": "Sibling", "kv_connector_module_path": __name__, "kv_role": role}


def test_vllm_serve_under_the_old_name_shows_its_stats(start, node, model, tmp_path):
    keys = {"use_layerwise": "false", "mooncake_rpc_port": "0", "load_async": True}
    transfer = multi(old(node, name="MooncakeConnectorStoreV1", **keys))
    # This mimics Ascend with VLLM_PLUGINS=ascend, which leaves our plugin out.
    with Server(model("llama"), transfer, tmp_path / "serve.log", VLLM_PLUGINS="") as server:
        start("llama").ask(tokens(1000))
        server.wait_until_up()
        reply = server.complete(tokens(1000) + tokens(200, 1))
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 896
        assert reply["kv_transfer_params"] is None
        eventually(lambda: server.metric(HITS, engine="0", model_name="tiny") == 896)
        eventually(lambda: server.metric(MISSES, reason="not_stored") == 256)
        eventually(lambda: "'tokens_hit': 896" in server.log())
        assert [server.log().count(f"{key} has no effect") for key in keys] == [1, 1, 1]


@pytest.mark.parametrize("name", ["AscendPoolConnector", "AscendStoreConnector"])
def test_a_lone_connector_shows_its_stats(start, node, name):
    engine = start("llama", old(node, name=name), in_process=False, disable_log_stats=False)
    engine.ask(tokens(1000))
    engine.forget()
    assert engine.ask(tokens(1000)).cached == 896

    def read(llm):
        ours = [metric for metric in llm.get_metrics() if "ascend_store" in metric.name]
        llm.llm_engine.do_log_stats()
        return {(m.name, m.labels.get("reason") or m.labels["tier"]): m.value for m in ours}

    assert engine.call(read) == {
        ("vllm:ascend_store_tokens_hit", "memory"): 896,
        ("vllm:ascend_store_tokens_hit", "disk"): 0,
        ("vllm:ascend_store_tokens_hit", "backend"): 0,
        ("vllm:ascend_store_tokens_missed", "not_stored"): 896,
    }
    line = "tokens_hit=896, tokens_hit.memory=896, tokens_missed.not_stored=896"
    assert f"KV Transfer metrics: {line}" in engine.log()


def test_a_busy_engine_gathers_stats_once_a_second_and_an_idle_one_at_once(
    stand_in, node, monkeypatch
):
    engine, batches = stand_in([full()]), []
    clock = SimpleNamespace(monotonic=lambda: 1.0, sleep=scheduler.time.sleep)
    monkeypatch.setattr(scheduler, "time", clock)
    gather = engine.scheduler.connector.get_kv_connector_stats
    engine.scheduler.connector.get_kv_connector_stats = lambda: batches.append(gather())

    def missed():
        total = sum((Counter(batch.data) for batch in batches if batch), Counter())
        return total["tokens_missed.not_stored"] // 96

    def run_one(seed):
        request = engine.add(tokens(100, seed))
        engine.run(until=request.is_finished)

    long = engine.add(tokens(100), max_tokens=3000)
    engine.run(until=lambda: long.num_output_tokens)
    before = missed()
    run_one(1)
    assert missed() == before
    clock.monotonic = lambda: 2.5
    engine.turn()
    run_one(2)
    assert missed() == 2
    engine.abort(long)
    engine.run()
    assert missed() == 3


def test_the_old_names_are_left_for_vllm_ascend_to_register(monkeypatch):
    monkeypatch.setattr(KVConnectorFactory, "_registry", {})
    assert plugin.AscendStoreConnector is plugin.MooncakeConnectorStoreV1
    plugin.register()
    assert list(KVConnectorFactory._registry) == [plugin.AscendStoreConnector.__name__]


@pytest.fixture
def chip(monkeypatch):
    """Make the platform look like vllm-ascend's, to this package's code only."""
    from vllm.platforms import current_platform

    def device_type(platform):
        return "npu" if sys._getframe(1).f_globals["__name__"].startswith("ascend_store") else "cpu"

    chip = SimpleNamespace(name="A2")
    monkeypatch.setattr(type(current_platform), "device_type", property(device_type))
    utils = SimpleNamespace(get_ascend_device_type=lambda: chip)
    monkeypatch.setitem(sys.modules, "vllm_ascend", SimpleNamespace(utils=utils))
    monkeypatch.setitem(sys.modules, "vllm_ascend.utils", utils)
    return chip


def test_the_schedulers_side_never_touches_the_npu(stand_in, node, chip, monkeypatch):
    """The stand-in's workers share the process, and have their caches on the CPU."""
    touched, kept = [], []

    class Watched:
        def __init__(self, real=None):
            self.real = real

        def __getattr__(self, name):
            if sys._getframe(1).f_globals["__name__"].startswith("ascend_store"):
                touched.append(name)
            return getattr(self.real, name)

    monkeypatch.setattr(torch, "npu", Watched(), raising=False)
    monkeypatch.setattr(torch, "accelerator", Watched(torch.accelerator))
    monkeypatch.setitem(sys.modules, "torch_npu", Watched())
    binding = SimpleNamespace(register_pinned_host_memory=lambda: kept.append(True))
    monkeypatch.setitem(sys.modules, "vllm_ascend.cpu_binding", binding)
    writer, reader = (stand_in([full(), mamba()], transfer=old(node)) for _ in range(2))
    writer.ask(tokens(500))
    assert reader.ask(tokens(500)).cached == 496
    assert kept and not touched


def test_every_option_that_selects_the_nz_format_is_in_a_layers_identity(chip):
    def fields(kernel="AscendMLAImpl", **flags):
        layer = attention(object, impl=type(kernel, (), flags)())
        layers = SimpleNamespace(static_forward_context={"a": layer})
        return str(layer_fields(SimpleNamespace(compilation_config=layers), "a", spec))

    spec = full().kv_cache_specs["a"]
    seen = [fields(), fields(enable_kv_nz=False), fields(enable_kv_nz=True)]
    seen += [fields(fa_quant_layer=True), fields("AscendC8AttentionBackendImpl")]
    chip.name = "A5"
    assert seen[0] == seen[1] and len({*seen, fields()}) == 5


def test_the_old_connector_name_keeps_its_roles_and_notes_ignored_keys(stand_in, node, said):
    def engine(role, **keys):
        return stand_in([full()], transfer=old(node, role, **keys), ranks=2)

    producer, idle = engine("kv_producer", use_layerwise=True), engine("kv_consumer")
    assert said().count("use_layerwise has no effect") == 1
    turn = list(producer.ask(tokens(500), max_tokens=100).all_token_ids)
    pages = node.status()["pages"]
    assert idle.ask(tokens(500)).cached == idle.ask(tokens(500, 1)).cached == 0
    assert node.status()["pages"] == pages
    assert engine("kv_consumer", consumer_is_to_load=True).ask(turn).cached == 496

    saver = engine("kv_consumer", consumer_is_to_put=True)
    assert saver.ask(tokens(500)).cached == 0
    turn = list(saver.ask(tokens(500, 2), max_tokens=100).all_token_ids)
    assert producer.ask(turn).cached == 592


def test_a_consumer_that_does_nothing_still_starts_its_hosts_node(stand_in, nodes):
    stand_in([full()], transfer=old(nodes, "kv_consumer"))
    assert eventually(nodes.status)["embedded"]


def test_without_lookups_an_engine_still_saves(stand_in, node):
    reader, writer = stand_in([full()]), stand_in([full()], {"enable_lookup": "false"})
    reader.ask(tokens(500))
    assert writer.ask(tokens(500)).cached == 0
    writer.ask(tokens(500, 1))
    assert reader.ask(tokens(500, 1)).cached == 496
    eventually(lambda: node.count("tokens_missed.bypassed") == 2 * 496)


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"backend": None}, "MOONCAKE_CONFIG_PATH"),
        ({"layerwise_num_shared_buffers": 2}, "share device buffers"),
        ({"name": "LayerwisePoolConnector"}, "LayerwisePoolConnector is not provided"),
    ],
)
def test_a_refusal_comes_while_vllm_builds_its_config(model, nodes, monkeypatch, keys, error):
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs

    monkeypatch.delenv("MOONCAKE_CONFIG_PATH", raising=False)
    for transfer in (old(nodes, **keys), multi(sibling(), old(nodes, **keys))):
        config = KVTransferConfig(**transfer)
        arguments = EngineArgs(model("llama"), skip_tokenizer_init=True, kv_transfer_config=config)
        with pytest.raises(ValueError, match=error):
            arguments.create_engine_config()


def test_the_backends_own_notes_are_logged(stand_in, nodes, said, tmp_path, monkeypatch):
    from ascend_store.pool_client import embedded_node

    monkeypatch.setattr(embedded_node, "start", lambda *args, **kwargs: False)
    keys = {"worker_addr": "127.0.0.1:1", "use_layerwise": True}
    (file := tmp_path / "yuanrong.json").write_text(json.dumps(keys))
    monkeypatch.setenv("YR_CONFIG_PATH", str(file))
    stand_in([full()], transfer=old(nodes, backend="Yuanrong"), ranks=2)
    assert said().count("use_layerwise") == 1


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("order", [1, -1], ids=["second", "first"])
def test_a_child_connector_handles_only_its_own_messages(stand_in, node, order, overlap):
    groups = [full(), window(64), mamba()]
    children = [sibling(), old(node)][::order]
    writer, reader = (
        stand_in(groups, transfer=multi(*children), ranks=2, overlap=overlap) for _ in range(2)
    )
    parent = reader.scheduler.connector
    assert parent.sub_connectors[::order][0].greetings == [Greeting()] * 2
    writer.ask(tokens(1000))
    request = reader.ask(tokens(1000))
    assert request.cached == 992
    assert parent.request_finished_all_groups(request, ()) == (False, {"remote_host": "here"})
    for engine in (writer, reader):
        engine.assert_nothing_held()
    eventually(lambda: node.status()["leased_bytes"] == 0)


def test_of_two_children_with_a_hit_the_first_loads(stand_in, node):
    children = multi(old(node), old(node, cache_prefix="other"))
    writer, reader = (stand_in([full(), mamba()], transfer=children) for _ in range(2))
    writer.ask(tokens(500))
    assert reader.ask(tokens(500)).cached == 496
    reader.assert_nothing_held()
    eventually(lambda: node.count("tokens_hit") == node.count("tokens_missed.bypassed") == 496)
    eventually(lambda: node.status()["leased_bytes"] == 0)


def test_a_child_does_not_wait_for_its_load_while_a_sibling_has_one(stand_in, node, gate):
    children = [old(node, cache_prefix=prefix) for prefix in "ab"]
    for seed, child in enumerate(children):
        stand_in([full()], transfer=child).ask(tokens(500, seed))
    reader = stand_in([full()], transfer=multi(*children))
    ours = reader.workers[0].connector.sub_connectors
    gates = [gate(SimpleNamespace(connector=child), "load") for child in ours]

    def first_child_waits_with(seed):
        request = reader.add(tokens(500, seed))
        reader.run(until=lambda: request.status.name == "WAITING_FOR_REMOTE_KVS")
        return reader.scheduler.schedule().kv_connector_metadata.metadata[0].idle

    assert first_child_waits_with(0) and not first_child_waits_with(1)
    for opened in gates:
        opened.set()
    reader.run()
    reader.assert_nothing_held()


def test_a_prompt_under_pd_transfer_is_left_to_the_earlier_child_connector(stand_in, node):
    stand_in([full()]).ask(tokens(500))
    for order, cached in ((1, 0), (-1, 496)):
        engine = stand_in([full()], transfer=multi(*[sibling(), old(node)][::order]))
        request = engine.add(tokens(500))
        request.kv_transfer_params = {"do_remote_prefill": True}
        engine.run()
        assert request.cached == cached


def test_only_a_child_that_never_loads_lets_local_hits_diverge(stand_in, node):
    for loads in (False, True):
        children = sibling("kv_consumer"), old(node, "kv_consumer", enable_lookup=loads)
        engine = stand_in([full(), mamba()], transfer=multi(*children))
        assert engine.scheduler.connector.supports_divergent_local_hybrid_hits is not loads


@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("setting", [None, "fail"])
def test_a_childs_failed_load_is_recomputed_unless_both_policies_are_fail(
    stand_in, node, said, policy, setting
):
    groups = [full(), mamba()]
    stand_in(groups).ask(tokens(500))
    transfer = multi(sibling(), old(node, on_load_failure=setting), kv_load_failure_policy=policy)
    reader = stand_in(groups, transfer=transfer)
    assert ("on_load_failure has no effect" in said()) is (
        (policy, setting) == ("recompute", "fail")
    )

    def broken(*args):
        raise RuntimeError("the copy failed")

    reader.workers[0].connector.sub_connectors[1]._worker._cache.device.load = broken
    request = reader.add(tokens(500))
    reader.run()
    assert request.num_output_tokens == (0 if policy == setting == "fail" else 4)
    reader.assert_nothing_held()
    eventually(lambda: node.count("tokens_missed.copy_failed") == 496)


class FailingSibling(Sibling):
    """A sibling connector that reports a hit for every request and fails every load."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 16, True

    def get_transfer_results(self, finished_req_ids):
        return base.KVConnectorTransferResults(finished_recving={"r0"}, failed_recving={"r0"})


def test_a_siblings_failed_load_still_follows_the_parents_policy(stand_in, node):
    failing = sibling() | {"kv_connector": "FailingSibling"}
    engine = stand_in([full()], transfer=multi(failing, old(node)))
    request = engine.add(tokens(500))
    while request.status.name != "WAITING_FOR_REMOTE_KVS":
        step = engine.scheduler.schedule()
    engine.scheduler.update_from_output(step, engine.model_executor.execute_model(step).result())
    assert request.status.name == "FINISHED_ERROR"
