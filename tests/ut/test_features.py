"""An exception in an optional feature costs that feature, and nothing else."""

import logging
from collections import Counter

import pytest

from ascend_store.admin import metrics
from ascend_store.cli import checks
from ascend_store.cli.remote import plain
from ascend_store.core.hints import Hint, Notice
from ascend_store.core.pages import Origin
from ascend_store.core.reasons import Reason
from ascend_store.core.visits import Visit
from ascend_store.node import usage
from ascend_store.node.demand import Demand
from ascend_store.node.desk.pins import Pins
from ascend_store.node.events import Events
from ascend_store.node.eviction.fallback import with_lru_fallback
from ascend_store.node.eviction.learned import Learned
from ascend_store.node.eviction.leaves import Leaves
from ascend_store.node.fates import Fates
from ascend_store.node.features import Features
from ascend_store.node.forks import Forks
from ascend_store.node.hints import Hints
from ascend_store.node.journal import Journal
from ascend_store.node.removals import Removals
from ascend_store.node.shadows import Shadows
from ascend_store.node.tier import MemoryTier
from ascend_store.node.trail import Trail
from ascend_store.node.verdicts import Judge
from ascend_store.pool import wire
from ascend_store.v1 import admin_pb2 as pb
from tests.estimates import description
from tests.fuzz.node import CAPACITY_BYTES, Node
from tests.ut import pages
from tests.ut.pages import PAGE, chain

pytestmark = pytest.mark.breaks_features

ENGINE = description()
ORIGIN = Origin(ENGINE.namespace)
BREAKAGES = [
    (feature, owner, name)
    for feature, owner, names in (
        ("miss_analysis", Judge, "verdict"),
        ("miss_analysis", Journal, "looked_up hear recent"),
        ("miss_analysis", Fates, "note of"),
        ("estimates", Demand, "looked_up saving reported status"),
        ("estimates", Shadows, "play"),
        ("fork_detection", Trail, "leave num_seen"),
        ("hints", Forks, "looked_up"),
        ("hints", Hints, "hear tick"),
        ("pins", Pins, "looked_up tick"),
        ("events", Events, "stored removed"),
        ("events", Removals, "_note tick"),
        ("usage", usage, "status"),
        ("learned_eviction", Learned, "asked saving awaited read prospects worths"),
        ("learned_eviction", Leaves, "add use remove victims"),
    )
    for name in names.split()
]


def bug(*_):
    raise ZeroDivisionError("a planted bug")


def content(key, shard, size):
    return (key * size)[:size]


def serve_request(client, name):
    """Look a prompt up, save it, load it and report on it, as an engine does."""
    keys = chain(name, 4)
    lookup, prompt = pages.lookup(keys), pages.run(keys, origin=ORIGIN)
    lookup.origin, lookup.request, lookup.num_tokens = ORIGIN, name, 2048
    assert [type(reply) for reply in client.send(lookup)].count(wire.Found) == 1
    assert client.save(prompt, content) and client.load(prompt, content)
    visit = Visit(name, 2048, 0, (), ((Reason.NOT_STORED, 2048),))
    client.send(wire.Report(counts={"tokens_missed.not_stored": 2048}, visits=[visit]))
    return prompt


def keep(client, prompt):
    hint = Hint(keeps=(("", 60.0),))
    notice = Notice(hint, b"id", True, ORIGIN, prompt.keys, 1, b"", ((prompt.keys, PAGE),))
    client.send(wire.Hinted(notice=notice))


def status(client):
    return client.send(wire.Status())[-1].status


@pytest.fixture
def node():
    with Node(has_backend=False) as node:
        yield node


@pytest.mark.parametrize(
    ("feature", "owner", "name"), BREAKAGES, ids=lambda part: getattr(part, "__name__", part)
)
def test_the_node_serves_on_with_its_memory_and_says_what_failed(
    monkeypatch, caplog, feature, owner, name
):
    is_broken, original = False, getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (bug if is_broken else original)(*args))
    with Node(has_backend=False) as node:
        client = node.connect()
        client.send(ENGINE)
        earlier = serve_request(client, "earlier")
        is_broken = True
        keep(client, serve_request(client, "first"))
        assert client.load(earlier, content)
        assert client.send(pages.lookup(chain("earlier", 4)))[-1].prefix == b"\1" * 4
        for number in range(20):  # more than the memory holds
            serve_request(client, f"later {number}")
        state = status(client)
        answer = node.admin("GetStatus", pb.GetStatusRequest())

    assert [name for name in state["counts"] if "failed" in name] == [f"features_failed.{feature}"]
    assert (state["leased_bytes"], state["used_bytes"]) == (0, CAPACITY_BYTES)
    assert sum(n for name, n in state["counts"].items() if "tokens_missed" in name) == 22 * 2048
    (record,) = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert feature in record.getMessage() and record.exc_info[0] is ZeroDivisionError

    (told,) = pb.GetStatusResponse.FromString(answer.response).nodes
    samples = [sample for family in metrics.families(told, 0) for sample in family.samples]
    failed = [each.labels for each in samples if "features_failed" in each.name and each.value]
    assert failed == [{"feature": feature}]
    (fault,) = [each for each in checks.node(plain(told), told.version) if each.level == "fault"]
    assert feature in fault.text


def test_keeps_end_with_the_feature_that_would_have_ended_them(node, monkeypatch):
    client = node.connect()
    keep(client, prompt := serve_request(client, "kept"))
    assert status(client)["pinned_bytes"] == 4 * PAGE
    monkeypatch.setattr(Hints, "tick", bug)
    node.settle()
    keep(client, prompt)
    state = status(client)
    assert (state["pinned_bytes"], state["counts"]["hints_refused.no_node"]) == (0, 1)


@pytest.mark.parametrize(
    ("feature", "method", "message"),
    [
        ("miss_analysis", "SummarizeMisses", pb.SummarizeMissesRequest(since={"seconds": 60})),
        ("estimates", "TraceRequests", pb.TraceRequestsRequest()),
        ("events", "WatchEvents", pb.WatchEventsRequest()),
    ],
)
def test_a_call_that_needs_a_failed_feature_is_refused(node, feature, method, message):
    assert not node.admin(method, message).code
    getattr(node.server._features, feature).call(bug)
    answer = node.admin(method, message)
    assert answer.code == "FAILED_PRECONDITION" and feature in answer.error


def test_a_malformed_message_costs_its_client_and_no_feature(node):
    notice = Notice(Hint(is_last_turn=True), b"id", True, ORIGIN, b"ragged", 1, b"", ())
    assert [type(each) for each in node.connect().send(wire.Hinted(notice=notice))] == [
        wire.Refused
    ]
    assert status(node.connect())["counts"] == {"clients_refused": 1}


def learned_tier(num_pages):
    features = Features()
    eviction = with_lru_fallback(Learned, features.learned_eviction)
    return MemoryTier(num_pages * PAGE, eviction, features=features)


@pytest.mark.parametrize("num_good_calls", range(4))
def test_lru_takes_over_in_the_middle_of_a_write(monkeypatch, num_good_calls):
    tier, (used, unused, new) = learned_tier(8), (chain(name, 4) for name in "abc")
    for keys in (used, unused):
        pages.find(tier, keys)
        pages.store(tier, keys)
    pages.find(tier, used)
    calls = iter([Leaves.remove] * num_good_calls)
    monkeypatch.setattr(Leaves, "remove", lambda *args: next(calls, bug)(*args))
    pages.find(tier, new)
    assert pages.store(tier, new) == 4 and not tier.features.learned_eviction.is_on
    assert [pages.present(tier, keys) for keys in (used, unused, new)] == ["1111", "0000", "1111"]


def test_a_drain_gets_every_page_once_though_the_ranking_fails_halfway(monkeypatch):
    tier, walk = learned_tier(8), Leaves.walk
    pages.store(tier, chain("a", 8))
    monkeypatch.setattr(
        Leaves, "walk", lambda self: (bug() if i == 3 else row for i, row in enumerate(walk(self)))
    )
    rows = Counter(row for batch in tier.best_first(8 * PAGE) for row in batch.tolist())
    assert list(rows.values()) == [1] * 8 and not tier.features.learned_eviction.is_on
