"""Test vLLM's real scheduler with stand-in workers that check every byte of KV that they read."""

import random
import time
from functools import partial

import pytest
from vllm import SamplingParams, envs
from vllm.config import KVEventsConfig
from vllm.v1.request import RequestStatus

from ascend_store import UnsupportedError
from ascend_store.engines.vllm import versions
from ascend_store.engines.vllm.patches import PATCHES
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.engine import connector
from tests.support.vllm.stand_in import (
    DRAFT,
    chunked,
    compressed,
    drafter_window,
    finish,
    full,
    lookups_are_answered,
    mamba,
    ring,
    unknown,
    window,
)

MODELS = {
    "full": [full()],
    "window": [window(65)],
    "chunked": [chunked(4096)],
    "mamba": [mamba()],
    "full+window": [full(), window(64), window(64)],
    "full+window of other blocks": [full(64), window(50, 16)],
    "full+chunked": [full(), chunked(96)],
    "full+mamba": [mamba(), full(), mamba()],
    "full+mamba of other blocks": [full(), mamba(64)],
    "compressed+window": [compressed(4, 64), full(64), window(64)],
    "all four": [full(32), window(100, 16), chunked(128, 32), mamba(32)],
    "full+ring": [full(), ring()],
}
each_model = pytest.mark.parametrize("groups", MODELS.values(), ids=MODELS)
each_overlap = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


def aligned(groups, num_tokens):
    block = max(group.block_size for group in groups)
    return num_tokens // block * block


def test_the_stand_in_notices_a_wrong_byte(stand_in, node):
    writer, reader = stand_in([full()]), stand_in([full()])
    writer.ask(tokens(300))
    reader.workers[0].connector._worker._cache.device.load = lambda *_: None
    with pytest.raises(AssertionError, match="wrong KV"):
        reader.ask(tokens(300))


@each_model
@each_overlap
def test_prompts_and_turns_hit_to_the_block(stand_in, node, groups, overlap):
    writer, reader = (stand_in(groups, overlap=overlap, ranks=2, chunk=200) for _ in range(2))
    for seed, length in enumerate([639, 640, 641, 700]):
        writer.ask(tokens(length, seed))
        assert reader.ask(tokens(length, seed)).cached == aligned(groups, length - 1)
    # A turn may end anywhere in a block, and a window must still reach back from its last boundary.
    for num_output in range(60, 80):
        turn = writer.ask(tokens(333, num_output), num_output)
        follow_up = reader.ask([*turn.all_token_ids, *tokens(40)])
        assert follow_up.cached == aligned(groups, turn.num_tokens - 1)
    finish(node, writer, reader)


@each_model
def test_a_fork_is_hit_to_within_a_block(stand_in, node, groups):
    engines = [stand_in(groups) for _ in range(3)]
    hits = [e.ask(tokens(730) + tokens(400, seed + 1)).cached for seed, e in enumerate(engines)]
    assert hits[2] == aligned(groups, 730)


@each_overlap
@pytest.mark.parametrize("others", [[], [window(64)]], ids=["dense", "window"])
def test_a_drafters_layers_are_stored(stand_in, node, model, overlap, others):
    groups = [full(layers=("a", "b", DRAFT)), *others]
    options = {"overlap": overlap, "drafter": model("llama", 1)}
    writer, reader = stand_in(groups, **options), stand_in(groups, **options)
    turn = writer.ask(prompt := tokens(641), 100)
    assert reader.ask(prompt).cached == 640
    # The drafter's KV for the last block depends on the token after it.
    reader.reset_prefix_cache()
    assert reader.ask([*prompt[:640], 5, 6]).cached <= 624
    assert reader.ask([*turn.all_token_ids, 5]).cached == 736
    assert stand_in(groups, drafter=model("llama", 2)).ask(prompt).cached == 0
    finish(node, writer, reader)


@each_overlap
def test_a_drafters_sliding_window_is_stored(stand_in, node, overlap):
    groups = [full(), drafter_window(64)]
    writer, reader = (stand_in(groups, overlap=overlap, chunk=200) for _ in range(2))
    for seed, length in enumerate([639, 640, 641, 700]):
        turn = writer.ask(prompt := tokens(length, seed), 70)
        assert reader.ask(prompt).cached == aligned(groups, length - 1)
        follow_up = reader.ask([*turn.all_token_ids, *tokens(10)])
        assert follow_up.cached == aligned(groups, turn.num_tokens - 1)
    finish(node, writer, reader)

    # The control: the workers would notice a window that was not loaded.
    reader.reset_prefix_cache()
    device = reader.workers[0].connector._worker._cache.device
    device.load = lambda route, *args, load=device.load: route.group or load(route, *args)
    reader.workers[0].memory.zero_()
    with pytest.raises(AssertionError, match=r"wrong KV in 1\.a"):
        reader.ask(prompt)


@pytest.mark.parametrize(("backend", "hit"), [("FlashInferBackend", 0), ("OtherBackend", 288)])
def test_batch_invariance_turns_the_pool_off_where_vllm_turns_its_own_cache_off(
    stand_in, node, said, monkeypatch, backend, hit
):
    from ascend_store.engines.vllm import worker

    monkeypatch.setattr(worker, "layer_fields", lambda *_: {"backend": backend})
    monkeypatch.setitem(vars(envs), "VLLM_BATCH_INVARIANT", True)
    stand_in([full()]).ask(tokens(300))
    assert stand_in([full()]).ask(tokens(300)).cached == hit
    assert ("the pool is not used: VLLM_BATCH_INVARIANT" in said()) is (hit == 0)


def test_an_engine_hits_with_every_optional_ability_turned_off(stand_in, node, said, monkeypatch):
    lacks = versions._Lacks([], {ability: ["something"] for ability in versions.Ability})
    monkeypatch.setattr(versions, "_lacks", lambda: lacks)
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    writer = stand_in([full(), mamba()], ranks=2, kv_events_config=events)
    assert [said().count(ability.value) for ability in versions.Ability] == [1] * len(
        lacks.optional
    )
    reader = stand_in([full(), mamba()], ranks=2)
    writer.ask(tokens(300))
    assert reader.ask(tokens(300)).cached == 288
    assert writer.scheduler.connector.take_events() == []
    assert reader.scheduler.connector.get_kv_connector_stats() is None
    finish(node, writer, reader)


def test_an_unknown_kind_of_group_is_refused_by_name(stand_in, node):
    with pytest.raises(UnsupportedError, match="RSWAManager"):
        stand_in([full(), unknown()])


@each_model
@each_overlap
def test_many_requests_load_and_save_while_blocks_are_short(stand_in, nodes, groups, overlap):
    # So that pages are also evicted between lookup and load.
    nodes.serve(memory="1MiB", eviction="lru")
    blocks = 55 * len(groups)
    engines = [stand_in(groups, overlap=overlap, ranks=2, num_blocks=blocks) for _ in range(2)]
    chance, texts, requests = random.Random(1), [tokens(150)], []
    for step in range(800):
        engine = chance.choice(engines)
        if step % 8 == 0:
            text = chance.choice(texts)[: chance.randint(1, 500)] + tokens(
                chance.randint(1, 150), step
            )
            requests.append((engine, engine.add(text, chance.randint(1, 60))))
            texts.append(list(chance.choice(requests)[1].all_token_ids))
        if step % 190 == 90:
            assert engine.reset_prefix_cache(reset_running_requests=True)
        if step % 190 == 180:
            engine.sleep(level=1, mode="keep", reset_connector=chance.random() < 0.5)
            engine.wake_up()
        if step % 50 == 0:
            engine, request = chance.choice(requests[-8:])
            engine.abort(request)
        engine.turn()
    finish(nodes, *engines)
    ends = {RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ABORTED}
    assert {request.status for _, request in requests} <= ends
    assert nodes.count("tokens_hit") > 1000


@each_overlap
def test_a_preempted_request_finds_what_it_had_generated(stand_in, node, overlap):
    engine = stand_in([full()], overlap=overlap)
    engine.ask(prompt := tokens(300), 1)
    request = engine.add(prompt, 400)  # its own hit is as long as the pool's
    engine.run(lambda: request.num_tokens > 600)
    assert engine.reset_prefix_cache(reset_running_requests=True)
    engine.run()
    assert (request.num_preemptions, request.num_output_tokens) == (1, 400)
    assert node.count("tokens_hit") == 512
    finish(node, engine)


@pytest.mark.parametrize(
    "groups", [[full()], [full(), window(64), mamba()]], ids=["dense", "hybrid"]
)
def test_a_save_outlives_its_requests_preemption(stand_in, node, gate, groups):
    writer, reader = stand_in(groups, num_blocks=400), stand_in(groups)
    opened = gate(writer.workers[0], "save")
    request = writer.add(prompt := tokens(400), 50)
    writer.run(lambda: request.num_output_tokens > 2)
    writer.scheduler.running.remove(request)
    writer.scheduler._preempt_request(request, 0)
    for seed in range(1, 8):  # these take every block that is free, several times over
        other = writer.add(tokens(900, seed), 1)
        writer.run(other.is_finished)
    opened.set()
    finish(node, writer)
    assert reader.ask(prompt).cached == 384
    assert (request.num_preemptions, request.num_output_tokens) == (1, 50)


def test_only_what_the_engine_lacks_is_loaded(stand_in, nodes):
    nodes.serve()
    reader, writer = stand_in([full()]), stand_in([full()])
    prompt = tokens(3000)
    reader.ask(prompt[:2710], 1)
    writer.ask(prompt)
    read_before = nodes.count("pages_read")
    assert reader.ask(prompt).cached == 2992
    assert nodes.count("pages_read") - read_before == 3  # from 2,688 on, in pages of 128


@pytest.mark.parametrize("failing", ["one rank", "one block", "the states"])
def test_a_failed_load_is_recomputed_once(stand_in, node, gate, failing):
    groups = [full(), mamba()]
    writer, reader = stand_in(groups, ranks=3), stand_in(groups, ranks=3)
    writer.ask(prompt := tokens(330))
    device, attempts = reader.workers[1].connector._worker._cache.device, []

    def load(route, block_ids, addresses, load=device.load):
        attempts.append(route.group)
        if failing == "one block" and route.group == 0:
            load(route, block_ids[:6], addresses[:6])
        if failing == "one rank" or route.group == (failing == "the states"):
            raise OSError("an injected fault")
        load(route, block_ids, addresses)

    device.load = load
    slow_rank = gate(reader.workers[2], "load")
    request = reader.add(prompt)
    reader.run(lambda: attempts)
    for _ in range(3):
        reader.turn()
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    slow_rank.set()
    finish(node, reader)
    assert (request.cached, request.num_output_tokens) == (0, 4)
    assert len(attempts) <= 2
    assert node.count("tokens_missed.copy_failed") == 320


def test_a_failed_load_does_not_block_the_loads_behind_it(stand_in, node, gate):
    groups, prompts = [window(33)], [tokens(500, seed) for seed in range(12)]
    writer, reader = stand_in(groups), stand_in(groups, num_blocks=40)
    for prompt in prompts:
        writer.ask(prompt)
    device, failures = reader.workers[0].connector._worker._cache.device, [OSError("injected")]

    def load(*args, load=device.load):
        if failures:
            raise failures.pop()
        load(*args)

    device.load = load
    opened = gate(reader.workers[0], "load")
    # A load takes three blocks, and recomputing takes more blocks than the other loads leave.
    requests = [reader.add(prompt) for prompt in prompts]
    lookups_are_answered(node)
    reader.turn()
    opened.set()
    finish(node, reader)
    assert [request.cached for request in requests] == [0] + [496] * 11


def test_loads_that_a_reset_has_undone_reserve_no_blocks(stand_in, node):
    writer, engine = stand_in([full()]), stand_in([full()], num_blocks=150)
    prompts = [tokens(500, seed) for seed in range(6)]
    for prompt in prompts:
        writer.ask(prompt)
    requests = [engine.add(prompt) for prompt in prompts]
    lookups_are_answered(node)
    engine.turn()
    engine.abort(requests.pop(0))
    assert engine.reset_prefix_cache(reset_running_requests=True)
    finish(node, engine)
    assert [request.cached for request in requests] == [496] * 5


@pytest.mark.parametrize(
    "groups", [[full()], [full(), window(64), mamba()]], ids=["dense", "hybrid"]
)
def test_a_streaming_session_is_saved_incrementally(stand_in, node, groups):
    writer, reader = stand_in(groups), stand_in(groups)
    session = writer.add(
        tokens(380), 4, resumable=True
    )  # its last sample ends a page, and is dropped
    for seed in (1, 2):
        writer.run(lambda: session.status == RequestStatus.WAITING_FOR_STREAMING_REQ)
        writer.stream(session, tokens(150, seed))
    writer.run(lambda: session.status == RequestStatus.WAITING_FOR_STREAMING_REQ)
    writer.abort(session)
    finish(node, writer)
    assert reader.ask([*session.all_token_ids[:-1], 5, 6]).cached == 688


def test_a_page_without_one_ranks_shard_is_a_miss(stand_in, node):
    writer, reader = (stand_in([full()], ranks=2, chunk=256) for _ in range(2))
    device, saves = writer.workers[1].connector._worker._cache.device, []

    def save(*args, save=device.save):
        saves.append(args)
        if len(saves) == 2:
            raise OSError("an injected fault")
        save(*args)

    device.save = save
    writer.ask(tokens(1000))
    assert reader.ask(tokens(1000)).cached == 256
    # The reader saved the missing shard.
    assert stand_in([full()], ranks=2).ask(tokens(1000)).cached == 992


@pytest.mark.parametrize("when", ["looked up", "waiting", "loading", "saving"])
@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_an_abort_leaves_nothing_held(stand_in, node, gate, when, policy):
    groups = [full(), window(64)]
    stand_in(groups).ask(tokens(500))
    engine = stand_in(groups, {"on_load_failure": policy}, num_blocks=150)
    opened = gate(engine.workers[0], "save" if when == "saving" else "load")
    if when == "waiting":
        engine.add(tokens(1500, 1), 30)
        engine.run(
            lambda: engine.scheduler.running and engine.scheduler.running[0].num_output_tokens
        )
    request = engine.add(tokens(500) + tokens(400, 2), 20)
    if when == "waiting":
        engine.turn()
        assert request.status == RequestStatus.WAITING
    elif when == "loading":
        engine.run(lambda: request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    elif when == "saving":
        engine.run(lambda: request.num_output_tokens)
    engine.abort(request)
    engine.turn()
    opened.set()
    finish(node, engine)
    side = engine.scheduler.connector._scheduler
    assert (len(side.store._requests), len(side.store.jobs), side._requests) == (0, 0, {})


def test_a_page_evicted_after_its_lookup_is_recomputed(stand_in, nodes):
    nodes.serve(memory="1MiB")
    writer, reader = stand_in([full()]), stand_in([full()])
    writer.ask(tokens(500))
    request = reader.add(tokens(500))
    reader.scheduler.connector.get_num_new_matched_tokens(request, 0)
    store = reader.scheduler.connector._scheduler.store
    now = store._clock()
    store._clock = lambda: now  # so that the lookup result does not expire
    time.sleep(2)  # For this long, eviction spares the pages that a lookup has found.
    for seed in range(1, 12):
        writer.ask(tokens(3500, seed))
    reader.run()
    assert (request.cached, request.num_output_tokens) == (0, 4)
    assert nodes.count("tokens_missed.evicted") == 496


@pytest.mark.parametrize("how", ["setting", "child"])
def test_where_a_failed_load_is_fatal_a_hit_is_reserved_first(stand_in, nodes, gate, said, how):
    nodes.serve(memory="1MiB")
    writer = stand_in([full()])
    ours = connector(nodes.dir, lookup_timeout=10, on_load_failure="fail")
    parent = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    parent["kv_connector_extra_config"] = {"connectors": [ours]}
    assert "reported only once the node holds" not in said()
    reader = stand_in([full()], transfer=ours if how == "setting" else parent)
    assert not reader.scheduler.recompute_kv_load_failures
    assert "reported only once the node holds" in said()

    writer.ask(tokens(500))
    request = reader.add(tokens(500))
    eventually(lambda: reader.scheduler.connector.get_num_new_matched_tokens(request, 0)[0])
    assert nodes.status()["leased_bytes"] > 0
    for seed in range(1, 12):
        writer.ask(tokens(3500, seed))
    reader.run()
    assert (request.cached, request.num_output_tokens) == (496, 4)
    finish(nodes, reader)


def test_vllm_ascend_keeps_its_load_failure_policy_for_a_mamba_model(
    stand_in, node, model, said, monkeypatch
):
    from ascend_store.engines.vllm import connector as module

    class Ascend:
        device_type = "npu"

    monkeypatch.setattr(module, "current_platform", Ascend)
    assert stand_in([full()]).scheduler.recompute_kv_load_failures
    hybrid = stand_in([full(), mamba()], model=model("qwen3next"))
    assert not hybrid.scheduler.recompute_kv_load_failures
    assert "reported only once the node holds" not in said()  # the pool's loads are recomputed


@pytest.mark.parametrize("name", ["full", "full+window", "full+mamba"])
def test_max_offload_tokens_caps_what_a_request_saves(stand_in, node, name):
    writer, reader = stand_in(MODELS[name]), stand_in(MODELS[name])
    in_output = 592 if "mamba" in name else 608  # that state is gone by the turn's end
    cases = [(0, 0), (300, 288), (610, in_output), (-1, 624), (True, 0), ("0", 0)]
    for seed, (cap, hit) in enumerate(cases):
        extra = {"kv_transfer_params": {"max_offload_tokens": cap}}
        params = SamplingParams(max_tokens=40, ignore_eos=True, extra_args=extra)
        turn = writer.ask(tokens(600, seed), 40, params=params).all_token_ids
        finish(node, writer)
        assert reader.ask(list(turn)).cached == hit
    finish(node, reader)


@each_overlap
def test_loaded_requests_do_not_wait_for_each_others_blocks(stand_in, node, overlap):
    """Each load takes 14 of the 39 blocks, and either request's first step would take 12 more."""
    groups = [*(window(256, 128) for _ in range(3)), full(128)]
    options = {"num_blocks": 40, "max_model_len": 1536, "overlap": overlap}
    writer, reader = stand_in(groups, **options), stand_in(groups, **options)
    prompts = [tokens(1350, seed) for seed in range(2)]
    for prompt in prompts:
        writer.ask(prompt[:1025], 1)
    finish(node, writer)
    requests = [reader.add(prompt) for prompt in prompts]
    finish(node, reader)
    assert [request.num_output_tokens for request in requests] == [4, 4]
    assert min(request.cached for request in requests) >= 1024


def test_each_method_of_the_engine_is_wrapped_once(stand_in, node):
    engine = stand_in([full()], transfer=connector(node.dir, handover=True))
    scheduler = engine.scheduler
    owners = (engine, engine.model_executor, scheduler, scheduler.kv_cache_manager.block_pool)
    wrapped = {
        name: getattr(value.__wrapped__, "__self__", None) is owner
        for owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, partial) and hasattr(value, "__wrapped__")
    }
    assert {"post_step", "schedule"} <= wrapped.keys() <= {patch.name for patch in PATCHES}
    assert all(wrapped.values())
