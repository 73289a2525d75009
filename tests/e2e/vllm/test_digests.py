"""An engine shares nothing until its digests are known, and they cover all that decides its KV."""

import shutil
import threading
import time
from math import inf

import numpy as np
import pytest
import torch
import vllm
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from ascend_store.engines.fingerprint import weight_digest
from ascend_store.engines.vllm.identity import (
    media,
    namespace_fields,
    namespace_manager,
    weight_checks,
)
from ascend_store.v1 import admin_pb2 as pb
from ascend_store.worker import live_weights
from tests.support import admin
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.stand_in import StandInExecutor, StandInWorker, full, mamba, window


@pytest.fixture
def hold(monkeypatch):
    """Provide a function that blocks a hashing function until the returned event is set.

    No request waits for the blocked function.
    """
    events = []

    def hold(module, name):
        events.append(released := threading.Event())
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: released.wait(60) and function(*args))
        monkeypatch.setattr(namespace_manager, "_FILES_WAIT_S", 0)
        monkeypatch.setattr(namespace_manager, "_LIVE_WAIT_S", 0)
        return released

    yield hold
    for event in events:
        event.set()


def settle(engine):
    """Let the engine compute its digests, as it does when idle."""
    side = engine.scheduler.connector._scheduler
    eventually(lambda: side.on_idle() or side.namespaces.namespace())
    return engine


def first_miss(node, request_id):
    with admin.client(node) as api:
        return api.explain(pb.Prompt(request_id=request_id)).explanations[0].misses[0]


def with_a_large_tensor(monkeypatch):
    build = StandInWorker.__init__

    def init(worker, *args):
        build(worker, *args)
        worker.model.large = torch.nn.Parameter(torch.zeros(512, 512))

    monkeypatch.setattr(StandInWorker, "__init__", init)


def edit_one_element(worker):
    worker.model.large.data[0, 1] += 1


def test_weight_files_that_differ_in_one_byte_share_nothing(stand_in, node, model, tmp_path):
    stand_in([full()]).ask(tokens(300))
    copy = shutil.copytree(model("llama"), tmp_path / "copy")
    assert stand_in([full()], model=str(copy)).ask(tokens(300)).cached == 288
    data = bytearray((copy / "model.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    (copy / "model.safetensors").write_bytes(data)
    assert stand_in([full()], model=str(copy)).ask(tokens(300)).cached == 0


@pytest.mark.parametrize("groups", [[full()], [full(), window(64)], [full(), mamba()]])
def test_requests_are_served_during_hashing_and_saved_after_it(stand_in, node, hold, groups):
    other = stand_in(groups)
    other.ask(tokens(300))
    released = hold(weight_digest, "_combine")
    engine = stand_in(groups)
    assert engine.ask(tokens(300), request_id="early").cached == 0
    assert first_miss(node, "early").reason == "hashing_weights"
    engine.ask(tokens(300, 1))
    running = engine.add(tokens(300, 2), 200)
    engine.run(lambda: running.num_output_tokens > 50)
    released.set()
    settle(engine).run()
    assert other.ask(tokens(300, 1)).cached == 0
    assert other.ask([*running.all_token_ids, 11]).cached == 496
    engine.assert_nothing_held()


@pytest.mark.parametrize("changes", [True, False])
def test_nothing_is_shared_between_an_unknown_call_and_its_check(
    stand_in, node, hold, monkeypatch, changes
):
    with_a_large_tensor(monkeypatch)
    engine, other = stand_in([full()]), stand_in([full()])
    other.ask(tokens(300))
    running = engine.add(tokens(100, 1), 300)
    engine.run(lambda: running.num_output_tokens)
    engine.collective_rpc(edit_one_element if changes else lambda worker: None)
    released = hold(live_weights, "_chunks")
    during = engine.add(tokens(300))
    engine.run(lambda: running.num_output_tokens > 200)
    assert during.cached == 0
    released.set()
    settle(engine).run()
    assert other.ask(running.all_token_ids).cached == (96 if changes else 384)
    assert engine.reset_prefix_cache()
    assert engine.ask(tokens(300)).cached == (0 if changes else 288)


def test_a_call_during_the_first_digest_blocks_no_request(stand_in, node, monkeypatch):
    """After such a call the engine cannot trust its weight files, so its live weights name it."""
    stand_in([full()]).ask(tokens(300))
    chunks, is_slow = live_weights._chunks, threading.Event()

    def slow_chunks(tensor):
        while is_slow.is_set():
            time.sleep(0.001)
            yield np.empty(0, np.uint8)
        yield from chunks(tensor)

    monkeypatch.setattr(live_weights, "_chunks", slow_chunks)
    monkeypatch.setattr(weight_checks, "_FINISH_TIMEOUT_S", inf)
    hits = []
    for _ in range(2):
        is_slow.set()
        engine = stand_in([full()])
        engine.add(tokens(100, 1))
        engine.collective_rpc(lambda worker: None)
        is_slow.clear()
        hits.append(engine.ask(tokens(300)).cached)
    assert hits == [0, 288]


def test_a_version_of_weights_that_differ_in_one_element_is_not_shared(stand_in, node, monkeypatch):
    with_a_large_tensor(monkeypatch)
    engines = [stand_in([full()]) for _ in range(3)]
    engines[1].collective_rpc(edit_one_element)
    for engine in engines:
        engine.set_weight_version("1")
    assert [engine.ask(tokens(300)).cached for engine in engines] == [0, 0, 288]


def test_a_trainer_that_calls_the_models_own_loader_is_noticed(stand_in, node, monkeypatch):
    def load_weights(model, value):
        model.weight.data.fill_(value)

    first_worker = property(lambda executor: executor.workers[0])
    monkeypatch.setattr(StandInExecutor, "driver_worker", first_worker, raising=False)
    monkeypatch.setattr(torch.nn.Linear, "load_weights", load_weights, raising=False)
    engine, other = stand_in([full()]), stand_in([full()])
    other.ask(tokens(300))
    engine.workers[0].model.load_weights(2)
    assert engine.ask(tokens(300)).cached == 0
    engine.ask(tokens(300, 1))
    assert other.ask(tokens(300, 1)).cached == 0


def another_release(monkeypatch, tmp_path, number):
    monkeypatch.setattr(vllm, "__version__", f"0.36.{number}")


def another_plugin_release(monkeypatch, tmp_path, number):
    info = tmp_path / str(number) / f"vllm_acme-{number}.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: vllm-acme\nVersion: {number}.0\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nacme = acme:register\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setattr(namespace_fields, "_platform_package", lambda: "acme")


def another_model_class(monkeypatch, tmp_path, number):
    plugin = {"__name__": "plugin", "Linear": torch.nn.Linear}
    exec(f"class Model(Linear):\n    def forward(self, x):\n        return {number}", plugin)
    model = plugin["Model"](1, 1, bias=False)
    monkeypatch.setattr(StandInWorker, "get_model", lambda worker: model)


@pytest.mark.parametrize(
    ("install", "field", "shown", "remedy"),
    [
        (another_release, "engine_version", "vLLM 0.36.2", "same releases"),
        (another_plugin_release, "engine_version", "vllm-acme 2.0", "device plugin"),
        (another_model_class, "model_code", "", "same code"),
    ],
)
def test_explain_names_the_code_that_differs(
    stand_in, node, monkeypatch, tmp_path, install, field, shown, remedy
):
    for number in (1, 2):
        install(monkeypatch, tmp_path, number)
        # Setting `weights_id` does not exempt the model's code from the namespace.
        engine = stand_in([full()], {"weights_id": "ours"})
        assert engine.ask(tokens(513), request_id=f"r{number}").cached == 0
    miss = first_miss(node, "r2")
    (difference,) = miss.near_miss.differences
    assert (miss.reason, difference.field) == ("other_namespace", field)
    assert shown in difference.ours and remedy in miss.remedy


def test_only_media_that_the_front_end_hashed_and_nobody_asserted_are_shared(stand_in, node):
    def ask(engine, name, is_listed):
        position = PlaceholderRange(offset=140, length=16)
        item = MultiModalFeatureSpec(None, "image", name, position, mm_hash=name)
        headers = {media._HEADER: name} if is_listed else None
        assert engine.reset_prefix_cache()
        engine.scheduler._plan_encoder_inputs = skip_the_encoder
        return engine.ask(tokens(300), mm_features=[item], trace_headers=headers).cached

    def skip_the_encoder(request, num_computed, num_new, budget, *args, **kwargs):
        return [], num_new, budget, [], [], []

    engine, other = stand_in([full()]), stand_in([full()])
    assert [ask(engine, "red", True), ask(other, "red", True)] == [0, 288]
    assert ask(other, "red", False) == 128
    assert [ask(engine, "blue", False), ask(engine, "blue", True)] == [128, 128]
    assert ask(other, "blue", True) == 128
