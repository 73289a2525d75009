"""Test resets, sleep and weight updates, on stand-in workers and then on the real engine."""

import pytest
from vllm.v1.request import RequestStatus

from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.stand_in import full, window

GROUPS = [full(), window(64)]


@pytest.mark.parametrize("reset_connector", [True, False])
@pytest.mark.parametrize("overlap", [False, True])
def test_an_engine_sleeps_with_saves_in_flight(stand_in, node, gate, reset_connector, overlap):
    engine, other = stand_in(GROUPS, overlap=overlap), stand_in(GROUPS)
    other.ask(tokens(500, 1))
    opened = gate(engine.workers[0], "save")
    request = engine.add(tokens(500), 100)
    engine.run(lambda: request.num_output_tokens > 30)
    assert engine.scheduler.connector.has_pending_push_work()
    opened.set()
    engine.sleep(level=1, mode="keep", reset_connector=reset_connector)
    engine.wake_up()
    engine.run()
    assert request.num_output_tokens == 100
    assert engine.ask(tokens(500, 1)).cached == 496
    assert other.ask(tokens(500)).cached == 496
    engine.assert_nothing_held()


@pytest.mark.parametrize("mode", ["keep", "abort"])
@pytest.mark.parametrize("load_has_ended", [False, True])
@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_an_engine_sleeps_with_a_load_in_flight(stand_in, node, gate, mode, load_has_ended, policy):
    stand_in(GROUPS).ask(tokens(500))
    engine = stand_in(GROUPS, {"on_load_failure": policy}, overlap=True)
    opened = gate(engine.workers[0], "load")
    request = engine.add(tokens(500))
    engine.run(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    opened.set()
    if load_has_ended:
        engine.run(lambda: engine.scheduler.finished_recving_kv_req_ids)
    engine.sleep(level=1, mode=mode)
    engine.wake_up()
    engine.run()
    assert (request.cached, request.num_output_tokens) == (
        (496, 4) if mode == "keep" else (None, 0)
    )
    engine.assert_nothing_held()
    eventually(lambda: node.status()["leased_bytes"] == 0)


def test_a_reset_gives_up_on_a_save_that_hangs(stand_in, node, gate):
    engine = stand_in(GROUPS, {"transfer_timeout": "100ms"}, num_blocks=200)
    opened = gate(engine.workers[0], "save")
    engine.run(engine.add(tokens(500)).is_finished)
    assert engine.reset_prefix_cache()
    engine.assert_nothing_held()
    engine.workers[0].memory.fill_(-3)  # as later requests would
    opened.set()
    engine.run()
    assert stand_in(GROUPS).ask(tokens(500)).cached == 0


@pytest.mark.parametrize("wake_first", [["weights"], None])
def test_a_deep_sleep_rejoins_once_the_weights_are_back(stand_in, node, wake_first):
    engine = stand_in(GROUPS)
    engine.ask(tokens(500))
    engine.sleep(level=2)
    engine.wake_up(wake_first)
    engine.collective_rpc("reload_weights")
    engine.wake_up()
    assert engine.ask(tokens(500)).cached == 496


@pytest.mark.parametrize("how", ["asleep", "paused", "extension"])
def test_weights_changed_without_notice_to_the_engine_are_detected(stand_in, node, said, how):
    engine, other = stand_in(GROUPS), stand_in(GROUPS)
    other.ask(tokens(500))
    if how == "extension":
        engine.collective_rpc(lambda worker: worker.set_weights(2))
    else:
        engine.sleep(level=1) if how == "asleep" else engine.pause_scheduler(clear_cache=False)
        engine.workers[0].set_weights(2)
        engine.wake_up()
    assert engine.ask(tokens(500)).cached == 0
    engine.ask(tokens(500, 1))
    assert other.ask(tokens(500, 1)).cached == 0
    assert "the weights have changed" in said()


def test_an_update_in_place_is_private_until_it_has_a_version(stand_in, node):
    def update(engine):
        engine.pause_scheduler(mode="keep")
        engine.release_kv_cache_memory()
        engine.collective_rpc("start_weight_update")
        engine.collective_rpc("update_weights", args=(2,))
        engine.collective_rpc("finish_weight_update")
        engine.wake_up()

    first, second = stand_in(GROUPS), stand_in(GROUPS)
    second.ask(tokens(500))
    update(first)
    assert first.ask(tokens(500)).cached == 0
    update(second)
    assert second.ask(tokens(500)).cached == 0
    for engine in (first, second):
        engine.set_weight_version("2")
    first.ask(tokens(500, 1))
    assert second.ask(tokens(500, 1)).cached == 496


def test_the_same_version_of_other_weights_is_not_shared(stand_in, node):
    engines = [stand_in(GROUPS), stand_in(GROUPS)]
    for value, engine in enumerate(engines, 2):
        engine.collective_rpc("reload_weights", args=(value,))
        engine.set_weight_version("1")
        assert engine.ask(tokens(500)).cached == 0


def test_nothing_computed_from_stale_kv_is_saved(stand_in, node):
    engine, other = stand_in([full()]), stand_in([full()])
    engine.workers[0].tolerates_old_kv = True  # vLLM itself goes on using it
    engine.ask(tokens(300))
    running = engine.add(tokens(300, 1), 300)
    engine.run(lambda: running.num_output_tokens)
    for each in (engine, other):
        each.collective_rpc("reload_weights", args=(2,))
        each.set_weight_version("2")
    on_old_hit = engine.ask(tokens(300) + tokens(300, 2))
    fresh = engine.ask(tokens(600, 3))
    assert on_old_hit.cached == 288
    assert node.count("saves_dropped.stale") == 2
    assert other.ask(running.all_token_ids).cached == 0
    assert other.ask(on_old_hit.prompt_token_ids).cached == 0
    assert other.ask(fresh.prompt_token_ids).cached == 592

    assert engine.reset_prefix_cache()
    engine.ask(tokens(300, 4))
    assert engine.ask(longer := tokens(300, 4) + tokens(300, 5)).cached == 288
    assert other.ask(longer).cached == 592


def test_a_load_that_an_update_overtakes_is_recomputed(stand_in, node, gate):
    stand_in(GROUPS).ask(tokens(500))
    engine = stand_in(GROUPS)
    opened = gate(engine.workers[0], "load")
    request = engine.add(tokens(500))
    engine.run(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    engine.collective_rpc("reload_weights", args=(2,))
    opened.set()
    engine.run()
    assert (request.cached, request.num_output_tokens) == (0, 4)


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    assert llm.reset_prefix_cache()


@pytest.mark.parametrize("in_process", [True, False])
def test_a_real_engine_shares_no_page_after_a_weight_update(start, node, model, in_process):
    first, second = start("llama", in_process=in_process), start("llama")
    updated = start(model("llama", 1), transfer=None)
    second.ask(tokens(500))
    first.call(reload, model("llama", 1))
    assert first.ask(tokens(500)) == updated.ask(tokens(500))
    assert "pages are private" in first.log()
    first.ask(tokens(500, 1))
    first.forget()
    assert second.ask(tokens(500, 1)).cached == 0

    second.call(reload, model("llama", 1))
    for engine in (first, second):
        engine.call(lambda llm: llm.update_weight_version("step-1"))
    for seed, (writer, reader) in enumerate([(first, second), (second, first)], 2):
        prompt = tokens(500, seed)
        writer.ask(prompt)
        writer.forget()
        updated.ask(prompt)
        assert reader.ask(prompt) == updated.ask(prompt)


@pytest.mark.parametrize("in_process", [True, False])
def test_the_real_engine_hits_after_a_reset_or_sleep_but_not_after_a_connector_reset(
    start, node, in_process
):
    engine = start("gemma3", in_process=in_process)
    engine.ask(tokens(700))
    own_hit = engine.ask(tokens(700))
    engine.forget()
    assert engine.ask(tokens(700)) == own_hit
    engine.call(lambda llm: (llm.sleep(), llm.wake_up()))
    assert engine.ask(tokens(700)) == own_hit
    assert node.count("tokens_hit") == 2 * 640

    assert engine.call(lambda llm: llm.reset_prefix_cache(reset_connector=True))
    assert engine.ask(tokens(700)).cached == 0
    assert "the connector was reset" in engine.log()
    engine.forget()
    assert engine.ask(tokens(700)) == own_hit
