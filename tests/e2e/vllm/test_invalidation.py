"""No request that reaches an engine after an invalidation hits KV from before it."""

import pytest
from vllm import SamplingParams
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored

from ascend_store.client import pb
from tests.e2e.vllm.conftest import PATIENT
from tests.support.admin import client
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.vllm.engine import connector
from tests.support.vllm.multi_connector import Sibling, multi
from tests.support.vllm.stand_in import full, mamba, window

PROMPT = tokens(300)


def invalidate(node, engine):
    with client(node) as admin:
        admin.invalidate(namespace=side_of(engine).namespaces.namespace().id)


def side_of(engine):
    parent = engine.scheduler.connector
    return getattr(parent, "sub_connectors", [parent])[-1]._scheduler


def restart(node):
    """Restart the node so that it knows the engine's namespace before the engine reconnects."""
    with client(node) as admin:
        eventually(lambda: list(admin.list_namespaces()))
        admin.set_mode(pb.MODE_ON)  # a change returns only once all rules are in their file
    node.restart()


def bypass_the_pool(engine):
    """Make later requests skip the lookup, so that no reply tells the engine of an invalidation."""
    side_of(engine).namespaces.scope_for = lambda request: None


@pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("source", ["loaded", "computed"])
@pytest.mark.parametrize("groups", [[full(), window(64)], [full(), mamba()]], ids=["swa", "mamba"])
def test_a_running_request_goes_on_and_leaves_nothing_to_hit(
    stand_in, node, groups, source, overlap
):
    transfer = connector(node.dir, **PATIENT)
    engine = stand_in(groups, transfer=multi(transfer) if overlap else transfer, overlap=overlap)
    if source == "loaded":
        engine.ask(PROMPT)
        assert engine.reset_prefix_cache()
    running = engine.add(PROMPT, 100)
    engine.run(lambda: running.num_output_tokens > 1)
    assert running.cached == (288 if source == "loaded" else 0)

    invalidate(node, engine)
    later = engine.add(PROMPT, 1)
    engine.run(later.is_finished)
    assert later.cached == 0 and not running.is_finished()
    engine.run()
    assert (running.num_preemptions, running.num_output_tokens) == (0, 100)

    # Only what the later request computed is in the prefix cache, or in the pool.
    assert engine.ask(list(running.all_token_ids)).cached == 288
    engine.assert_nothing_held()


def test_a_load_in_flight_does_not_enter_the_prefix_cache(stand_in, node, gate):
    prompt = tokens(257)  # whole pages, which load under one lease
    stand_in([full()]).ask(prompt)
    engine = stand_in([full()])
    opened = gate(engine.workers[0], "load")
    loading = engine.add(prompt, 40)
    engine.run(lambda: node.status()["leased_bytes"])
    invalidate(node, engine)
    engine.turn()
    opened.set()
    engine.run()
    assert loading.num_output_tokens == 40
    assert engine.ask(list(loading.all_token_ids)).cached == 0


def test_a_request_that_is_preempted_afterwards_is_cached_again(stand_in, node):
    engine = stand_in([full()])
    running = engine.add(PROMPT, 40)
    engine.run(lambda: running.num_output_tokens > 1)
    invalidate(node, engine)
    engine.run(engine.add(tokens(20, 1), 1).is_finished)
    assert engine.reset_prefix_cache(reset_running_requests=True)
    engine.run()
    bypass_the_pool(engine)
    assert engine.ask(list(running.all_token_ids)).cached == 336


@pytest.mark.parametrize("node_then", ["runs", "dies", "is new", "is new and stalls"])
def test_a_request_that_makes_no_lookup_misses_too(stand_in, node, node_then):
    engine = stand_in([full()], {"autostart": False, "lookup_timeout": 1})
    engine.ask(PROMPT)
    bypass_the_pool(engine)
    assert engine.ask(PROMPT).cached == 288
    if node_then.startswith("is new"):
        restart(node)
    invalidate(node, engine)
    if node_then == "dies":
        node.kill()
    if node_then == "is new and stalls":
        with node.stalled():
            assert engine.ask(PROMPT).cached == 0
    else:
        assert engine.ask(PROMPT).cached == 0


def test_a_restart_of_the_node_alone_leaves_the_prefix_cache_as_it_is(stand_in, node):
    engine = stand_in([full()], {"autostart": False})
    engine.ask(PROMPT)
    node.kill()
    assert engine.ask(PROMPT).cached == 288
    node.serve()
    assert engine.ask(PROMPT).cached == 288


def test_a_request_that_cannot_be_delayed_misses_until_a_new_node_has_answered(stand_in, node):
    engine = stand_in([full()], {"autostart": False})
    engine.ask(PROMPT)
    restart(node)
    invalidate(node, engine)
    with node.stalled():
        scoring = engine.add(PROMPT, params=SamplingParams(max_tokens=1))
        scoring.prefix_cache_hit_limit = 256  # as for the log-probabilities of a prompt's end
        engine.run(scoring.is_finished)
    assert scoring.cached == 0


def test_routers_get_removal_events_for_the_invalidated_blocks(stand_in, node):
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    engine, published = stand_in([full()], kv_events_config=events), []
    engine.scheduler.kv_event_publisher.publish = lambda batch: published.extend(batch.events)

    def hashes(kind):
        own = [each for each in published if isinstance(each, kind) and each.medium == "GPU"]
        return {block for each in own for block in each.block_hashes}

    running = engine.add(PROMPT, 100)
    engine.run(lambda: running.num_output_tokens > 1)
    invalidate(node, engine)
    engine.ask(tokens(3, 1), 1)
    assert len(hashes(BlockStored)) == 18 and hashes(BlockRemoved) == hashes(BlockStored)


class Claiming(Sibling):
    """A sibling connector that claims a hit on the first block of every prompt."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return (0 if num_computed_tokens else 16), False


class SimpleCPUOffloadConnector(Claiming):
    pass


def beside(stand_in, node, name):
    sibling = {"kv_connector": name, "kv_connector_module_path": __name__, "kv_role": "kv_both"}
    engine = stand_in([full()], transfer=multi(sibling, connector(node.dir, **PATIENT)))
    engine.workers[0].tolerates_old_kv = True  # the sibling loads nothing
    return engine


def test_a_sibling_connectors_cache_stops_hitting_unless_it_started_empty(stand_in, node):
    engine = beside(stand_in, node, "Claiming")
    assert engine.ask(PROMPT).cached == 16
    invalidate(node, engine)
    assert engine.ask(PROMPT).cached == 0
    assert beside(stand_in, node, "Claiming").ask(tokens(300, 1)).cached == 0
    assert beside(stand_in, node, "SimpleCPUOffloadConnector").ask(tokens(300, 2)).cached == 16


def test_a_transfer_just_after_an_invalidation_serves_only_its_own_request(stand_in, node):
    engine = beside(stand_in, node, "Claiming")
    engine.ask(tokens(300, 1))
    invalidate(node, engine)
    transferred = engine.add(PROMPT)
    transferred.kv_transfer_params = {"do_remote_prefill": True}
    engine.run()
    assert (transferred.cached, engine.ask(PROMPT).cached) == (16, 0)
    eventually(lambda: node.count("saves_dropped.invalidated"))
