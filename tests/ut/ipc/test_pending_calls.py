import itertools
from math import inf

from ascend_store.ipc.pending_calls import PendingCalls


def test_a_call_is_returned_for_one_reply_only():
    calls = PendingCalls()
    first, second = calls.add("a"), calls.add("b")
    assert (calls.get(second), calls.pop(second), calls.pop(second)) == ("b", "b", None)
    assert (list(calls.values()), calls.pop(first), len(calls)) == (["a"], "a", 0)


def test_tables_that_share_their_ids_never_repeat_one():
    ids = itertools.count(1)
    assert PendingCalls(ids).add("a") != PendingCalls(ids).add("b")


def test_the_reply_to_a_cancelled_call_is_still_expected():
    calls = PendingCalls()
    call_id = calls.add("a", now=1, timeout_s=2)
    calls.cancel(call_id)
    assert (len(calls), calls.next_deadline(), calls.get(call_id)) == (1, 3, None)
    assert calls.pop(call_id) is None
    assert not calls


def test_no_timeout_runs_before_the_peer_is_ready():
    calls = PendingCalls()
    assert calls.next_deadline() == calls.oldest_sent_at() == inf
    calls.add("a", now=1, timeout_s=5)
    calls.add("b", now=4, timeout_s=3)
    assert (calls.oldest_sent_at(), calls.next_deadline()) == (1, 6)
    assert calls.next_deadline(peer_ready_at=10) == 13


def test_clearing_the_deadlines_does_not_affect_later_calls():
    calls = PendingCalls()
    calls.add("a", now=0, timeout_s=1)
    calls.clear_deadlines()
    calls.add("b", now=5, timeout_s=1)
    assert (len(calls), calls.next_deadline()) == (2, 6)


def test_pop_all_removes_one_call_at_a_time_and_skips_cancelled_ones():
    calls = PendingCalls()
    ids = [calls.add(name) for name in "abc"]
    calls.cancel(ids[1])
    assert [(name, len(calls)) for name in calls.pop_all()] == [("a", 2), ("c", 0)]
