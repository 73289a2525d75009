"""Test the table of SGLang patches, and how it is applied to a scheduler."""

import re
from types import SimpleNamespace

import pytest

from ascend_store.engines.sglang import hooks, scheduler_hooks
from ascend_store.engines.sglang.identity.weight_tracker import WeightTracker
from ascend_store.engines.sglang.request_tracker import RequestTracker
from tests.support.paths import ROOT


def fake(class_name, **fields):
    """Return an object with each member that the patch table lists for this SGLang class."""
    names = [patch.name for patch in hooks.PATCHES if patch.owner.endswith(f":{class_name}")]
    made = type(class_name, (), {})()
    vars(made).update({name: lambda *args, **kwargs: None for name in names}, **fields)
    return made


def num_wrappers(target):
    def depth(method):
        return 1 + depth(method.__wrapped__) if hasattr(method, "__wrapped__") else 0

    return {name: depth(member) for name, member in vars(target).items() if depth(member)}


@pytest.fixture
def scheduler(monkeypatch):
    monkeypatch.setattr(WeightTracker, "start_hashing", lambda self: None)
    monkeypatch.setattr(hooks, "REQUEST_TRACKING", SimpleNamespace(fits=True))
    monkeypatch.setattr(hooks, "ANSWERS", SimpleNamespace(fits=True))
    return fake(
        "Scheduler",
        is_initializing=True,
        tokenizer=None,
        scheduler_startup_begin=0.0,
        request_receiver=SimpleNamespace(),
        tree_cache=fake("BasePrefixCache"),
        decode_offload_manager=fake("DecodeKVCacheOffloadManager", cache_controller=None),
    )


def finish_building(scheduler):
    scheduler.init_startup_timing_summary()
    scheduler.is_initializing = False


def test_each_listed_method_is_wrapped_once_however_often_a_backend_attaches(scheduler):
    controller = fake("HiCacheController")
    targets = (scheduler, scheduler.tree_cache, scheduler.decode_offload_manager, controller)
    expected = [
        {name: 1 for name, member in vars(each).items() if callable(member)} for each in targets
    ]

    def track():
        tracker = RequestTracker(None, print)
        scheduler_hooks.attach(scheduler).track_requests(tracker, controller, print)

    for _ in range(2):
        track()
    finish_building(scheduler)
    track()
    assert [num_wrappers(each) for each in targets] == expected


def test_a_detached_backend_leaves_no_wrapper_of_its_own(scheduler):
    controller, tracker = fake("HiCacheController"), RequestTracker(None, print)
    attached = scheduler_hooks.attach(scheduler)
    finish_building(scheduler)
    before = num_wrappers(scheduler)
    attached.track_requests(tracker, controller, print)
    attached.stop_tracking(RequestTracker(None, print))
    assert num_wrappers(controller)
    attached.stop_tracking(tracker)
    assert (num_wrappers(scheduler), num_wrappers(controller)) == (before, {})


def test_a_request_is_tagged_with_its_own_message_also_within_a_batch(scheduler, monkeypatch):
    def handle(message):
        scheduler._maybe_namespace_elastic_radix_cache(f"req of {message}")

    def dispatch(message):
        if isinstance(message, str):
            handle(message)  # SGLang's dispatcher keeps the methods from before any patch.
        else:
            for each in message:
                scheduler.handle_generate_request(each)

    scheduler._request_dispatcher, scheduler.handle_generate_request = dispatch, handle
    attached, tagged = scheduler_hooks.attach(scheduler), []
    monkeypatch.setattr(attached.weights, "around_dispatch", lambda call, message: call(message))
    monkeypatch.setattr(attached.generations, "tag", lambda *pair: tagged.append(pair))
    finish_building(scheduler)
    scheduler._request_dispatcher("a")
    scheduler._request_dispatcher(["b", "c"])
    handle("d")
    assert tagged == [("req of a", "a"), ("req of b", "b"), ("req of c", "c"), ("req of d", None)]


def test_every_patch_is_explained_and_checked_at_start_up():
    abilities = [each for each in vars(hooks).values() if isinstance(each, hooks.OptionalAbility)]
    checked = {*hooks.STORAGE, *(need for each in abilities for need in each.needs)}
    for patch in hooks.PATCHES:
        assert patch.why and patch.if_missing
        assert (patch.owner, patch.name + patch.signature) in checked
    assert len({patch.symbol for patch in hooks.PATCHES}) == len(hooks.PATCHES)


def test_sglang_is_patched_only_through_the_patch_table():
    for path in (ROOT / "ascend_store/engines/sglang").rglob("*.py"):
        if path.name != "hooks.py":
            assert not re.search(r"setattr\(|Patcher\(|HookRegistry", path.read_text()), path
