"""Test which of an SGLang request's lookups count as its first."""

from types import SimpleNamespace

from ascend_store.engines.sglang.request_tracker import RequestTracker


class Req:
    rid, origin_input_ids, output_ids, skip_radix_cache_insert = "r", (1, 2, 3), (), False


def test_a_retracted_request_counts_as_looked_up_already():
    tracker, req, traces = RequestTracker(None, print), Req(), []
    batch = SimpleNamespace(forward_mode=SimpleNamespace(is_extend=lambda: True), reqs=[req])
    for _ in range(2):
        tracker.around_prefetch(SimpleNamespace(), lambda _: None, req)
        operation = SimpleNamespace(request_id=req.rid)
        traces.append(tracker.around_operation(lambda _: tracker.current, operation))
        req.output_ids = (4,)
        tracker.around_batch(lambda _: None, batch)
    assert [trace.was_looked_up for trace in traces] == [False, True]
