"""P/D transfers between two store schedulers on one tier, with a fake proxy and a fake clock."""

import functools
import itertools
import json
import logging
from types import SimpleNamespace

import pytest
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from msgspec import structs

from ascend_store.core.errors import SettingsError
from ascend_store.core.jobs import ABSENT
from ascend_store.core.keys import KeyScope
from ascend_store.core.namespace import Namespace
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.engines.vllm.features.disagg import KEY, DisaggRequests, position_of
from ascend_store.engines.vllm.options import read_options
from ascend_store.features.disagg.decode import SHORT_WAIT_S
from ascend_store.features.disagg.scheduler import DisaggScheduler
from ascend_store.protocol.hints import Hint
from ascend_store.scheduler.save_plan import SavePolicy
from tests.support.fakes.scheduler_engine import FULL, WINDOW, Engine, prompt, table
from tests.support.vllm import fake_configs

TIMEOUT_S = 10
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_host": None}
AT_ONCE = {"do_remote_decode": False, "do_remote_prefill": True, "transfer_id": "xfer-1"}


class Side(Engine):
    def __init__(self, role, groups=(FULL,), beside=None, **options):
        super().__init__(groups, **options)
        self.open_holds = beside.open_holds if beside else {}
        if beside:
            self.pool.tier = beside.pool.tier
        self.pool.create_hold, self.pool.release_hold = self._create_hold, self._release
        self.pool.renew_hold = self._renew
        transfers = DisaggScheduler(self.pool, TIMEOUT_S, lambda: self.now)
        self.exchange = DisaggRequests(transfers, role)

    def _create_hold(self, name, runs, seconds):
        if not self.pool.failure:
            self.open_holds[name] = sum(run.num_pages for run in runs), self.now + seconds
        return not self.pool.failure

    def _renew(self, name, seconds):
        if name in self.open_holds:
            self.open_holds[name] = self.open_holds[name][0], self.now + seconds

    def _release(self, name):
        oldest = next((each for each in self.open_holds if each.startswith(name)), None)
        self.open_holds.pop(oldest, None)

    def add(self, params, num_tokens=600, text="a", max_tokens=1, id="r", **fields):
        """Add a request. The other methods act on it until `turn_to` selects an earlier one."""
        self.request = SimpleNamespace(
            request_id=id, kv_transfer_params=params, max_tokens=max_tokens, pooling_params=None
        )
        part = self.exchange.side(self.request)
        self.prompt = prompt(num_tokens, text, transfer=part)._replace(id=id, **fields)
        self.store.on_new_request(self.prompt)
        return self.request, self.prompt

    def turn_to(self, added):
        self.request, self.prompt = added
        return self

    def end(self, status="FINISHED_LENGTH_CAPPED"):
        self.request.status = SimpleNamespace(name=status)
        self.store.request_finished(self.prompt.id, self.prompt.num_tokens)
        return json.loads(json.dumps(self.exchange.finish(self.request)))

    def prefill(self, params=TO_PREFILL, sources=table, **request):
        """Run a request's prefill and return its params. Its saves have not run yet."""
        if params is not ...:
            self.add(params, **request)
        self.admit(self.prompt, sources=sources)
        self.store.on_tokens_scheduled(self.prompt.id, self.prompt.num_tokens)
        return self.end()

    def wait(self, until=float("inf")):
        """Step as an idle engine does. Return the match, or None if `until` comes first."""
        while (
            match := self.store.get_num_new_matched_tokens(self.prompt, 0)
        ) is None and self.now < until:
            self.now += 0.001 + (0.0 if len(self.store.jobs) else self.exchange.idle_seconds())
        return match

    def decode(self, params=None, **request):
        """Run a request's decode side. Return the seconds waited, tokens loaded and misses."""
        started = self.now
        if params is not ...:
            self.add(params, **request)
        num_tokens = self.wait().num_tokens
        self.store.update_state_after_alloc(
            self.prompt.id, num_tokens, table, table, SavePolicy(False, False)
        )
        self.work()
        assert self.end() is None
        return self.now - started, num_tokens, dict(self.pool.request_stats[-1].misses)


def pair(groups=(FULL,), **options):
    producer = Side("kv_producer", groups, **options)
    return producer, Side("kv_consumer", groups, producer)


def about(seconds):
    return pytest.approx(seconds, abs=0.06)


@pytest.mark.parametrize("groups", [(FULL,), (FULL, WINDOW), (WINDOW,)])
@pytest.mark.parametrize("num_tokens", [17, 129, 511, 512, 513, 600])
def test_the_reader_waits_for_the_pages_which_are_held_until_it_has_them(groups, num_tokens):
    producer, consumer = pair(groups)
    params = producer.prefill(num_tokens=num_tokens)
    assert (params["do_remote_prefill"], params["do_remote_decode"]) == (True, False)
    consumer.add(params, num_tokens)
    assert consumer.wait(until=1) is None
    producer.work()
    hit = (num_tokens - 1) // 16 * 16
    num_pages = -(-hit // 128) * (FULL in groups) + (WINDOW in groups)
    assert list(producer.open_holds.values()) == [(num_pages, TIMEOUT_S)]

    came_at = consumer.now
    consumer.wait()
    assert consumer.admit(consumer.prompt) == hit
    assert consumer.now == about(came_at) and producer.open_holds
    consumer.work()
    assert consumer.store.totals() == {"tokens_hit": hit, "tokens_hit.memory": hit}
    assert not producer.open_holds
    consumer.end()
    producer.assert_nothing_left()
    consumer.assert_nothing_left()


def test_pages_that_arrive_by_the_deadline_are_loaded_and_the_wait_costs_few_lookups():
    producer, consumer = pair()
    producer.add(TO_PREFILL)
    producer.admit(producer.prompt)
    producer.store.on_tokens_scheduled("r", 256)
    producer.work()
    producer.store.on_tokens_scheduled("r", 600)
    assert consumer.decode(producer.end()) == (about(TIMEOUT_S), 256, {"handover_late": 336})
    first, *polls = consumer.pool.lookups
    assert not first.is_repeat and all(poll.is_repeat for poll in polls)
    assert 100 < len(polls) < 300
    assert not producer.open_holds
    consumer.assert_nothing_left()


def test_a_decoder_that_was_too_busy_to_poll_looks_up_once_more_after_the_deadline():
    producer, consumer = pair()
    consumer.add(producer.prefill())
    assert consumer.wait(until=TIMEOUT_S - 0.5) is None
    assert consumer.store.get_num_new_matched_tokens(consumer.prompt, 0) is None
    producer.work()
    consumer.now = TIMEOUT_S + 0.1
    assert consumer.decode(...)[1:] == (592, {})


def test_each_chunk_is_saved_at_once_and_never_shed_and_the_hold_outlasts_the_prefill():
    producer, consumer = pair((FULL, WINDOW), num_blocks=2)
    producer.add(TO_PREFILL, 1000)
    producer.admit(producer.prompt)
    jobs = []
    for num_tokens in (*range(128, 1000, 128), 1000):
        producer.now += 4
        producer.store.on_tokens_scheduled("r", num_tokens)
        (job,) = producer.store.take_jobs()
        jobs.append(job)
        ((_, expires_at),) = producer.open_holds.values()
        assert producer.store.jobs.backlogged and expires_at > producer.now + 4
    params = producer.end()
    assert list(producer.open_holds.values()) == [(9, producer.now + TIMEOUT_S)]
    producer.work(jobs)
    assert consumer.decode(params, num_tokens=1000) == (0, 992, {})
    producer.assert_nothing_left()


def test_pages_that_are_only_on_the_producers_disk_are_saved_again():
    producer, _ = pair()
    on_disk = {"prefix": bytes([Tier.DISK]) * 37, "speeds": {Tier.DISK: 1e9}}
    producer.pool.edit = lambda presence: structs.replace(presence, **on_disk)
    producer.add(TO_PREFILL)
    producer.admit(producer.prompt, num_local=592)
    producer.store.on_tokens_scheduled("r", 600)
    assert sum(run.num_pages for job in producer.work() for run in job.runs) == 5


def test_a_transfer_is_not_declined_as_too_slow():
    producer, consumer = pair()
    params = producer.prefill()
    producer.work()
    consumer.store._prefill_rate.record(100_000, 0.1)
    consumer.pool.edit = lambda presence: structs.replace(
        presence,
        prefix=presence.prefix.replace(b"\1", bytes([Tier.BACKEND])),
        speeds={Tier.BACKEND: 1e3},
    )
    assert consumer.decode({"do_remote_prefill": False})[1:] == (0, {"too_slow": 592})
    consumer.add(params)
    assert consumer.admit(consumer.prompt) == 592
    (load,) = consumer.work()
    assert load.timeout_s == load.queue_s == TIMEOUT_S


def no_window(group, start, stop):
    return [ABSENT] * (stop - start) if group else table(group, start, stop)


@pytest.mark.parametrize(
    "reason", ["node_down", "switched_off", "bypassed", "blocks_gone", "pool_full", "stale"]
)
def test_the_decoder_does_not_wait_for_pages_that_the_producer_could_not_save(reason, caplog):
    producer, consumer = pair((FULL, WINDOW))
    producer.pool.failure = Reason.NODE_DOWN if reason == "node_down" else None
    if reason == "switched_off":
        producer.pool.edit = lambda presence: structs.replace(presence, mode=Mode.OFF)
    producer.add(TO_PREFILL, hint=Hint(stores=False) if reason == "bypassed" else None)
    producer.admit(producer.prompt, sources=no_window if reason == "blocks_gone" else table)
    producer.store.on_tokens_scheduled("r", 256)
    if reason == "pool_full":
        producer.work(failure=Reason.POOL_FULL)
    elif reason == "stale":
        producer.store.stop_saving()
    producer.store.on_tokens_scheduled("r", 600)
    params = producer.end()
    assert params[KEY]["refusal"] == reason and not producer.open_holds
    assert consumer.decode(params) == (0, 0, {"handover_refused": 592})
    assert f"could not transfer a request: {reason}" in caplog.text


def test_a_dropped_save_at_a_fork_does_not_fail_the_transfer():
    def no_early_window(group, start, stop):
        return (no_window if stop < 30 else table)(group, start, stop)

    producer, _ = pair((FULL, WINDOW))
    producer.prefill(num_tokens=300)
    assert producer.prefill(sources=no_early_window)[KEY]["refusal"] is None
    assert producer.store.totals()["saves_dropped.blocks_gone"] == 1


def test_a_prompt_shorter_than_a_block_does_not_wait():
    producer, consumer = pair()
    assert consumer.decode(producer.prefill(num_tokens=16), num_tokens=16) == (0, 0, {})
    assert not producer.open_holds


def test_engines_that_can_never_share_log_that_once_and_do_not_wait(caplog):
    producer, consumer = pair()
    other = KeyScope(Namespace({"weights": "other"}), "terms")
    for _ in range(2):
        assert consumer.decode(producer.prefill(scope=other)) == (0, 0, {"other_namespace": 592})
    assert caplog.text.count(f"from namespace {other.namespace.id}") == 1
    assert consumer.decode(producer.prefill(text="b"), text="c") == (0, 0, {"not_stored": 592})
    assert "under other keys" in caplog.text
    assert not producer.open_holds


def test_waits_for_an_unreachable_producer_back_off_and_resume_when_its_pages_arrive(caplog):
    producer, consumer = pair()
    far = Side("kv_producer")
    waits = []
    while consumer.now < 1000:
        waited_s, _, misses = consumer.decode(far.prefill())
        assert misses == {"handover_late": 592}
        waits.append(waited_s)
        consumer.now += 5
    assert waits[:3] == [about(TIMEOUT_S), about(TIMEOUT_S), 0]
    assert 3 < sum(waited_s > 0 for waited_s in waits) < 10
    assert caplog.text.count("timed out twice in a row") == 1
    assert consumer.decode(producer.prefill())[0] == about(TIMEOUT_S)  # another engine's

    consumer.pool.tier = far.pool.tier
    far.work()
    assert consumer.decode(far.prefill(num_tokens=600)) == (0, 592, {})
    assert consumer.decode(far.prefill(text="b"), text="b")[0] == about(TIMEOUT_S)


@pytest.mark.parametrize(
    ("cause", "waited_s"),
    [
        ("node_down", 0),
        ("switched_off", 0),
        ("backend_down", SHORT_WAIT_S),
        ("backend_late", TIMEOUT_S),
    ],
)
def test_a_reader_whose_own_pool_is_down_reports_that_reason(cause, waited_s):
    producer, consumer = pair()
    fields = {"mode": Mode.SAVE_ONLY} if cause == "switched_off" else {"error": Reason(cause)}
    consumer.pool.edit = lambda presence: structs.replace(presence, **fields)
    consumer.pool.failure = Reason.NODE_DOWN if cause == "node_down" else None
    assert consumer.decode(producer.prefill()) == (about(waited_s), 0, {cause: 592})


def test_a_proxy_may_call_both_engines_at_once():
    producer, consumer = pair()
    consumer.add(AT_ONCE)
    assert consumer.wait(until=5) is None
    producer.prefill(TO_PREFILL | {"transfer_id": "xfer-1"})
    producer.work()
    assert producer.open_holds
    assert consumer.decode(...)[1:] == (592, {})
    assert not producer.open_holds


def test_a_proxy_may_pass_no_params_and_a_direct_request_waits_only_briefly(caplog):
    producer, consumer = pair()
    assert producer.prefill(None) is None and producer.open_holds
    consumer.add(None)
    assert consumer.wait(until=SHORT_WAIT_S / 2) is None
    producer.work()
    assert consumer.decode(...)[1:] == (592, {})
    assert not producer.open_holds

    straight = [consumer.decode(None, text="b") for _ in range(3)]
    assert straight == [(about(s), 0, {"not_stored": 592}) for s in (SHORT_WAIT_S, SHORT_WAIT_S, 0)]
    assert not caplog.text
    assert producer.prefill(None, max_tokens=2) is None and not producer.open_holds


def test_an_engine_with_both_roles_takes_its_role_from_each_request():
    first = Side("kv_both")
    second = Side("kv_both", beside=first)
    assert second.decode(None) == (0, 0, {"not_stored": 592}) and not first.open_holds
    assert second.decode(first.prefill())[0] == about(TIMEOUT_S)


@pytest.mark.parametrize(
    "damage",
    [
        *(None, 7, "x", [], {}),
        *({"num_tokens": value} for value in (-1, 1 << 70, True, 1.5, "many", None)),
        *({"name": value} for value in ("x" * 10**6, "\ud800", "0" * 32 + "\n", 3)),
        *({"prompt_index": -1}, {"max_tokens": "all"}, {"scope": "x"}),
        *({"sender": []}, {"namespace": "%s\n"}, {"refusal": "tired"}, {"refusal": {}}),
    ],
    ids=lambda damage: ascii(damage)[:30],
)
def test_malformed_params_cost_no_wait(damage, caplog):
    producer, consumer = pair()
    params = producer.prefill()
    params[KEY] = params[KEY] | damage if damage and isinstance(damage, dict) else damage
    for _ in range(2):
        assert consumer.decode(params) == (0, 0, {"not_stored": 592})
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_params_may_have_passed_through_protobuf():
    producer, consumer = pair()
    carried = Struct()
    carried.update(producer.prefill())
    params = MessageToDict(carried)
    assert type(params[KEY]["num_tokens"]) is float
    assert consumer.decode(params) == (about(TIMEOUT_S), 0, {"handover_late": 592})


@pytest.mark.parametrize("num_tokens", [0, 5, 100, 608, (1 << 31) - 1])
def test_params_for_other_tokens_cost_no_wait(num_tokens):
    producer, consumer = pair()
    params = producer.prefill()
    params[KEY]["num_tokens"] = num_tokens
    assert consumer.decode(params)[:2] == (0, 0)


def test_aborts_and_preemption_leave_nothing_held_and_wait_only_once():
    producer, consumer = pair()
    producer.add(TO_PREFILL)
    for _ in range(2):
        producer.admit(producer.prompt)
        producer.store.on_tokens_scheduled("r", 128)
        producer.store.request_preempted("r")
    assert len(producer.open_holds) == 1
    assert producer.end("FINISHED_ABORTED") is None and not producer.open_holds

    consumer.add(producer.prefill())
    assert consumer.wait(until=1) is None
    assert consumer.end("FINISHED_ABORTED") is None and not producer.open_holds

    consumer.add(producer.prefill(text="b"), text="b")
    consumer.wait()
    consumer.admit(consumer.prompt)
    consumer.store.request_preempted("r")
    assert consumer.decode(...)[0] == 0
    producer.work()
    for side in (producer, consumer):
        side.assert_nothing_left()
        assert not side.exchange._sides


def test_a_last_turn_is_transferred_whole_and_its_hint_goes_along():
    producer, consumer = pair()
    producer.pool.hint = lambda notice: True
    wish = {"ascend_store": {"last_turn": True}}
    params = producer.prefill(TO_PREFILL | wish, hint=Hint(is_last_turn=True))
    producer.work()
    assert params.items() >= wish.items()
    assert consumer.decode(params) == (0, 592, {})


@pytest.mark.parametrize("name", ["AscendPoolConnector", "AscendStoreConnector"])
def test_a_decoder_loads_and_saves_by_default(name):
    def options(role, **keys):
        return read_options(
            fake_configs.KVTransferConfig(name, role, {"handover": True, **keys}), {}
        )

    assert options("kv_consumer")[1:3] == (True, SavePolicy(True, True))
    assert options("kv_consumer", save_decode_cache=False)[1:3] == (True, SavePolicy(False, False))
    assert not options("kv_producer", enable_lookup=False).loads
    with pytest.raises(SettingsError, match="'handover' needs enable_lookup on a kv_consumer"):
        options("kv_consumer", enable_lookup=False)


def test_the_decoder_waits_only_for_as_many_tokens_as_the_producer_may_save():
    producer, consumer = pair((FULL, WINDOW))
    producer.add(TO_PREFILL)
    producer.store.get_num_new_matched_tokens(producer.prompt, 0)
    producer.store.update_state_after_alloc("r", 0, table, table, SavePolicy(max_tokens=300))
    producer.store.on_tokens_scheduled("r", 600)
    params = producer.end()
    producer.work()
    assert consumer.decode(params) == (0, 288, {"not_stored": 304})


LENGTHS = {"a": 600, "b": 300, "c": 900}


def call(side, params, texts="abc", n=1, **fields):
    """Add the requests that vLLM makes of one completion call, and return them in that order."""
    return [
        side.add(params, LENGTHS[text], text, id=f"{sample}cmpl-x-{index}-0badcafe", **fields)
        for index, text in enumerate(texts)
        for sample in ([f"{each}_" for each in range(n)] if n > 1 else [""])
    ]


def prefill_call(producer, params=TO_PREFILL, **options):
    """Return the `kv_transfer_params` that each request finishes with."""
    return [producer.turn_to(each).prefill(...) for each in call(producer, params, **options)]


def idle(side, seconds):
    """Step for so long, and check that no hold expires meanwhile."""
    for _ in range(seconds):
        side.now += 1
        assert all(expires_at > side.now for _, expires_at in side.open_holds.values())
        side.exchange.step()


@pytest.mark.parametrize(
    ("request_id", "position"),
    [
        ("cmpl-abc-2-0badcafe", ("cmpl-abc", 2, 0)),
        ("cmpl-abc-2-12345678", ("cmpl-abc", 2, 0)),
        ("cmpl-abc-12", ("cmpl-abc", 12, 0)),
        ("3_cmpl-my-7-0badcafe-1-0badcafe", ("cmpl-my-7-0badcafe", 1, 3)),
        ("3_chatcmpl-my-7-0badcafe", ("chatcmpl-my-7-0badcafe", 0, 3)),
        ("17-0badcafe", ("17-0badcafe", 0, 0)),
    ],
)
def test_a_request_id_gives_its_index_within_its_completion_call(request_id, position):
    assert position_of(request_id) == position


@pytest.mark.parametrize("groups", [(FULL,), (FULL, WINDOW)])
@pytest.mark.parametrize("passed_on", [0, 1, 2])
def test_the_params_of_any_one_prompt_transfer_every_prompt_of_a_list(groups, passed_on, caplog):
    producer, consumer = pair(groups)
    readers = call(consumer, prefill_call(producer)[passed_on])
    assert all(consumer.turn_to(each).wait(until=consumer.now + 1) is None for each in readers)
    producer.work()
    for reader, hit, num_left in zip(readers[::-1], (896, 288, 592), (2, 1, 0), strict=True):
        assert consumer.turn_to(reader).decode(...)[1:] == (hit, {})
        assert len(producer.open_holds) == num_left
    assert not caplog.text


def test_a_prompt_that_extends_the_first_of_its_list_is_awaited_to_its_own_end():
    producer, consumer = pair()
    params = producer.prefill(id="cmpl-x-0", num_tokens=300)
    producer.work()
    producer.prefill(id="cmpl-x-1")
    consumer.add(params, id="cmpl-x-1")
    assert consumer.wait(until=1) is None
    producer.work()
    assert consumer.decode(...)[1:] == (592, {})


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_pages_are_held_from_the_end_of_the_lists_last_prompt(order):
    producer, _ = pair()
    requests = call(producer, TO_PREFILL)
    for index in order:
        idle(producer, 3 * TIMEOUT_S + 1)
        producer.turn_to(requests[index]).prefill(...)
    assert [at for _, at in producer.open_holds.values()] == [producer.now + TIMEOUT_S] * 3
    with pytest.raises(AssertionError):  # with no reader, the holds do expire
        idle(producer, TIMEOUT_S)


def test_a_prompt_may_finish_before_the_next_arrives_and_a_calls_id_may_be_used_again():
    producer, _ = pair()
    producer.prefill(id="cmpl-x-0")
    idle(producer, 3)
    producer.add(TO_PREFILL, text="b", id="cmpl-x-1")
    idle(producer, 3 * TIMEOUT_S)
    producer.prefill(...)

    producer.open_holds.clear()  # as their readers do
    producer.prefill(id="cmpl-x-0")
    assert len(producer.open_holds) == 1
    producer.now += 2 * TIMEOUT_S
    producer.exchange.step()
    assert not producer.exchange._transfers._batches


@pytest.mark.parametrize("options", [{"texts": "aa"}, {"texts": "a", "n": 2}])
def test_the_last_decoder_of_equal_prompts_releases_their_pages(options):
    producer, consumer = pair()
    first, second = call(consumer, prefill_call(producer, **options)[0], **options)
    producer.work()
    assert consumer.turn_to(first).decode(...)[1] == 592 and producer.open_holds
    assert consumer.turn_to(second).decode(...)[1] == 592 and not producer.open_holds


@pytest.mark.parametrize("has_params", [True, False])
def test_a_call_does_not_end_the_hold_of_another_with_the_same_prompt(has_params):
    producer, consumer = pair()
    replies = [producer.prefill(id=id) for id in "xyz"]
    producer.add(TO_PREFILL, id="aborted")
    producer.admit(producer.prompt)
    producer.end("FINISHED_ABORTED")
    producer.work()
    assert len(producer.open_holds) == 3
    x, y, z = (
        functools.partial(consumer.add, reply if has_params else AT_ONCE, id=id)
        for id, reply in zip("xyz", replies, strict=True)
    )
    for reader in (y(), x()):
        assert consumer.turn_to(reader).decode(...)[1] == 592
    (left,) = producer.open_holds
    assert left.endswith(replies[2][KEY]["batch"])
    assert consumer.turn_to(z()).decode(...)[1] == 592 and not producer.open_holds


def test_pages_that_were_read_before_their_list_ended_are_not_held_again():
    producer, consumer = pair()
    first, same, last = call(producer, TO_PREFILL, "aab")
    producer.turn_to(first).prefill(...)
    producer.work()
    for reader in call(consumer, AT_ONCE, "aa"):
        consumer.turn_to(reader).decode(...)
    idle(producer, TIMEOUT_S)
    for request in (same, last):
        producer.turn_to(request).prefill(...)
    assert [num_pages for num_pages, _ in producer.open_holds.values()] == [3]


def test_a_list_that_is_aborted_on_either_side_leaves_nothing_held():
    producer, consumer = pair()
    first, *others = call(producer, TO_PREFILL)
    producer.turn_to(first).prefill(...)
    for request in others:
        producer.turn_to(request).end("FINISHED_ABORTED")
    assert not producer.open_holds

    for reader in call(consumer, prefill_call(producer)[0]):
        assert producer.open_holds
        consumer.turn_to(reader).end("FINISHED_ABORTED")  # before the engine has asked for it
    assert not producer.open_holds


@pytest.mark.parametrize("why", ["handover_refused", "other_namespace", "not_stored"])
def test_no_prompt_of_a_list_waits_where_the_first_would_wait_in_vain(why):
    producer, consumer = pair()
    own = prompt(1).scope
    fields = {
        "handover_refused": {"hint": Hint(stores=False)},
        "other_namespace": {"scope": KeyScope(Namespace({"weights": "other"}), own.compat_id)},
        "not_stored": {"scope": KeyScope(own.namespace, "another TP size")},
    }
    _, reader, _ = call(consumer, prefill_call(producer, **fields[why])[0])
    assert consumer.turn_to(reader).decode(...) == (0, 0, {why: 288})


def test_a_cap_on_the_tokens_to_save_holds_for_every_prompt_of_a_list():
    producer, consumer = pair()
    replies = []
    for request in call(producer, TO_PREFILL | {"max_offload_tokens": 400}, "ba"):
        added = producer.turn_to(request).prompt
        producer.store.get_num_new_matched_tokens(added, 0)
        producer.store.update_state_after_alloc(
            added.id, 0, table, table, SavePolicy(max_tokens=400)
        )
        producer.store.on_tokens_scheduled(added.id, added.num_tokens)
        replies.append(producer.end())
    producer.work()
    found = [consumer.turn_to(each).decode(...) for each in call(consumer, replies[0], "ba")]
    assert found == [(0, 288, {}), (0, 400, {"not_stored": 192})]
    assert not producer.open_holds


def test_params_of_the_previous_release_transfer_a_list_too():
    producer, consumer = pair()
    params = prefill_call(producer)[0]
    for field in ("prompt_index", "scope", "max_tokens", "batch"):
        del params[KEY][field]
    readers = call(consumer, params)
    assert consumer.turn_to(readers[2]).wait(until=1) is None
    producer.work()
    assert [consumer.turn_to(each).decode(...)[1] for each in readers] == [592, 288, 896]
    assert not producer.open_holds
