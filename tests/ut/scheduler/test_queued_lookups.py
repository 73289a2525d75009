"""Test the lookups of requests that wait in the engine's queue."""

import pytest

from ascend_store.core.lookup import LookupResult
from ascend_store.core.reasons import Mode, Reason
from ascend_store.protocol.clients import Notifications
from ascend_store.scheduler.lookup_refresher import LOOKAHEAD
from tests.support.fakes.scheduler_engine import SCOPE, Engine, prompt


def enqueue(engine, count):
    queue = [prompt(100, str(i), f"r{i}") for i in range(count)]
    for request in queue:
        engine.store.on_new_request(request)
    return queue


def backend_is_late(result):
    return LookupResult(prefix=bytes(len(result.prefix)), error=Reason.BACKEND_LATE)


def matched(engine, request):
    match = engine.store.get_num_new_matched_tokens(request, 0)
    return match and match.num_tokens


@pytest.fixture(params=["node", "backend"])
def after_a_stall(request):
    """Provide an engine, and 12 stored prompts that arrived while the node or a tier stalled."""
    engine = Engine()
    for i in range(12):
        engine.serve(prompt(100, str(i)))
    if request.param == "node":
        engine.pool.failure = Reason.NODE_LATE
    else:
        engine.pool.edit = backend_is_late
    queue = enqueue(engine, 12)
    engine.now += 0.5
    assert [matched(engine, each) for each in queue] == [0] * 12
    engine.pool.failure, engine.pool.edit = None, lambda result: result
    return engine, queue


@pytest.mark.parametrize("steps_first", [False, True])
def test_requests_admitted_long_after_a_stall_wait_for_a_new_lookup(after_a_stall, steps_first):
    engine, queue = after_a_stall
    engine.now += 6
    engine.pool.silent = True
    if steps_first:
        engine.store.take_jobs()
    assert [matched(engine, each) for each in queue] == [None] * 12
    assert all(engine.store.awaits_lookup(each.id) for each in queue)
    engine.pool.silent = False
    assert [matched(engine, each) for each in queue] == [96] * 12


def test_no_request_waits_again_just_after_a_failure(after_a_stall):
    engine, queue = after_a_stall
    engine.now += 1
    engine.pool.silent = True
    assert [matched(engine, each) for each in queue] == [0] * 12


def test_a_request_waits_for_only_one_retry(after_a_stall):
    engine, (request, *_) = after_a_stall
    engine.pool.edit, answers = backend_is_late, []
    for _ in range(3):
        engine.now += 6
        for engine.pool.silent in (True, False):
            answers.append(matched(engine, request))
    assert answers == [None, 0, 0, 0, 0, 0]


def test_a_busy_engine_retries_failed_lookups_before_it_needs_them(after_a_stall):
    engine, queue = after_a_stall
    for _ in range(100):
        engine.now += 0.05
        engine.store.take_jobs()
    engine.pool.silent = True
    assert [matched(engine, each) for each in queue] == [96] * 12


def test_an_old_result_without_a_failure_is_used_while_its_refresh_is_unanswered():
    engine = Engine()
    engine.serve(prompt(100, "0"))
    (request,) = enqueue(engine, 1)
    assert matched(engine, request) == 96
    engine.now += 6
    engine.pool.silent = True
    assert matched(engine, request) == 96


def test_a_queue_that_stands_still_refreshes_only_its_front_and_one_lookup_in_a_step():
    engine = Engine()
    queue, lookups = enqueue(engine, 1000), engine.pool.lookups
    lookups.clear()
    engine.now += 5
    for num_steps in range(1, 100):
        engine.store.take_jobs()
        assert len(lookups) == min(num_steps, LOOKAHEAD)
    assert [each.request_id for each in lookups] == [each.id for each in queue[:LOOKAHEAD]]


@pytest.mark.parametrize("per_step", [1, 4, 50])
def test_admission_from_a_long_queue_sends_no_lookup_after_the_first_step(per_step):
    engine = Engine()
    queue, lookups = enqueue(engine, 500), engine.pool.lookups
    engine.now += 5
    for at in range(0, len(queue), per_step):
        num_sent = len(lookups)
        for request in queue[at : at + per_step]:
            engine.admit(request)
            engine.store.request_finished(request.id, 0)
        assert not at or len(lookups) == num_sent
        engine.store.take_jobs()
        engine.now += 0.01
    assert len(lookups) == 2 * len(queue)
    assert engine.pool.num_batches < len(queue) / 10
    engine.assert_nothing_left()


def test_only_the_first_lookup_of_a_request_is_no_refresh():
    engine = Engine()
    (request,) = enqueue(engine, 1)
    engine.now += 2
    engine.store.take_jobs()
    engine.now += 2
    engine.admit(request)
    engine.store.request_preempted(request.id)
    engine.admit(prompt(150, "0", request.id, num_prompt_tokens=100))
    engine.store.request_finished(request.id, 0)
    engine.admit(request)
    assert [each.is_refresh for each in engine.pool.lookups] == [False, True, True, True, False]


def test_a_lookup_is_no_refresh_for_a_new_node_or_under_new_keys():
    engine = Engine()
    (request,) = enqueue(engine, 1)
    engine.pool.failure = Reason.NODE_DOWN
    matched(engine, request)
    engine.now, engine.pool.failure = 2, None
    matched(engine, request)
    engine.pool.notifications = Notifications(control=(SCOPE.namespace.id, 1, Mode.ON))
    engine.store.poll_node()
    matched(engine, request)
    assert [each.is_refresh for each in engine.pool.lookups] == [False] * 3
