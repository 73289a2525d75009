"""Test miss explanations with the real scheduler, workers and node. Each test has its own model."""

import time

import pytest

from ascend_store import Kind
from ascend_store.backend.driver import find_driver
from ascend_store.core.pages import KEY_BYTES
from ascend_store.v1 import admin_pb2 as pb
from tests.support import admin
from tests.support.nodes import Nodes, eventually
from tests.support.ranks import Engine, ModelLayer, prompt

DENSE = [ModelLayer()]
HYBRID = [ModelLayer(), ModelLayer(Kind.STATE)]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("misses") / "pool") as node:
        node.serve()
        yield node


@pytest.fixture(scope="module")
def api(node):
    with admin.client(node) as api:
        yield api


@pytest.fixture
def engine(node, request):
    """Provide a function that starts an engine with a model name unique to the test."""
    engines = []

    def start(model=DENSE, host=node, **options):
        engines.append(Engine(model, [host], name=request.node.name, **options))
        engines[-1].host = host
        return engines[-1]

    yield start
    for each in engines:
        each.__exit__()


def told(api, engine):
    (explanation,) = api.explain(pb.Prompt(request_id=engine.last_request)).explanations
    return explanation


def foreseen(api, engine, num_tokens, text=1, node=""):
    tokens = pb.Prompt(namespace=engine.namespace.id, token_ids=prompt(num_tokens, text))
    (explanation,) = api.explain(tokens, node).explanations
    return explanation


def reasons(explanation):
    return [(miss.reason, miss.num_tokens) for miss in explanation.misses]


def fields(miss):
    return [each.field for each in miss.near_miss.differences]


def store(engine, num_tokens, text=1):
    """Save a prompt and wait for the node, since ranks commit their leases asynchronously."""
    engine.ask(num_tokens, text)
    assert engine.save_failure is None
    engine.host.settled()


def test_misses_are_classified_by_the_state_at_the_time_of_the_lookup(api, engine, node):
    first = engine()
    store(first, 305)
    before = int(time.time())
    api.evict(namespace=first.namespace.id)
    assert reasons(foreseen(api, first, 513)) == [("evicted", 304), ("not_stored", 208)]
    assert first.ask(513) == 0
    eventually(lambda: foreseen(api, first, 513).hit_tokens_by_tier == {"memory": 512})

    explanation = told(api, first)
    assert reasons(explanation) == [("evicted", 304), ("not_stored", 208)]
    evicted, new = explanation.misses
    assert before <= evicted.loss_time.seconds <= time.time() and not new.HasField("loss_time")
    assert (explanation.engine, explanation.num_tokens) == (first.name, 513)

    (counts,) = (e["counts"] for e in node.status()["engines"] if e["name"] == first.name)
    assert counts["tokens_missed.evicted"] == 304
    assert counts["tokens_missed.not_stored"] + 304 == first.misses()["not_stored"]
    summary = api.summarize_misses()
    (miss,) = (each for each in summary.misses if each.reason == "evicted")
    assert miss.example_request_id == first.last_request
    assert summary.missed_tokens == sum(each.num_tokens for each in summary.misses)


def test_a_lost_checkpoint_is_distinguished_from_one_that_was_never_saved(api, engine):
    first = engine(HYBRID)
    store(first, 257)
    api.evict(namespace=first.namespace.id)
    # The pages come back, with checkpoints where these two prompts end.
    first.ask(513, saves=False)
    store(first, 529)
    assert first.ask(385, saves=False) == 0
    assert reasons(told(api, first)) == [("evicted", 256), ("no_checkpoint", 128)]


def test_misses_of_a_model_without_full_attention_are_classified_by_its_checkpoints(api, engine):
    first = engine([ModelLayer(Kind.STATE)])
    store(first, 97)
    assert foreseen(api, first, 129).hit_tokens_by_tier == {"memory": 96}
    api.evict(namespace=first.namespace.id)
    first.ask(129)
    assert reasons(told(api, first)) == [("evicted", 96), ("not_stored", 32)]


def test_pages_of_earlier_epochs_miss_as_invalidated(api, engine):
    first = engine()
    store(first, 257)
    api.invalidate(first.namespace.id)
    api.invalidate(first.namespace.id)
    assert first.ask(385) == 0
    assert reasons(told(api, first)) == [("invalidated", 256), ("not_stored", 128)]
    (namespace,) = api.list_namespaces(first.namespace_info.models[0])
    assert namespace.HasField("invalidate_time")


def test_pages_beyond_the_maximum_age_miss_as_expired(api, engine):
    first = engine()
    store(first, 257)
    api.set_max_age(1, first.namespace.id)
    eventually(lambda: first.ask(257, saves=False) == 0)
    assert reasons(told(api, first)) == [("expired", 256)]


def test_a_miss_caused_by_the_switch_is_reported_as_switched_off(api, engine):
    first = engine()
    store(first, 257)
    api.set_mode(pb.MODE_SAVE_ONLY, first.name)
    assert reasons(foreseen(api, first, 257)) == [("switched_off", 256)]
    first.ask(257)
    assert reasons(told(api, first)) == [("switched_off", 256)]


def test_a_near_miss_explains_only_the_tokens_that_the_other_namespace_has(api, engine):
    theirs, ours = engine(fields={"dtype": "a"}), engine(fields={"dtype": "b"})
    store(theirs, 257)
    ours.ask(385)
    near, new = told(api, ours).misses
    assert (near.reason, near.num_tokens, near.unproven) == ("other_namespace", 256, False)
    assert near.near_miss.namespace == theirs.namespace.id and "--dtype" in near.remedy
    (difference,) = near.near_miss.differences
    assert (difference.field, difference.ours, difference.theirs) == ("dtype", '"b"', '"a"')
    assert (new.reason, new.num_tokens, new.HasField("near_miss")) == ("not_stored", 128, False)

    ours.ask(257, text=2)
    was_new = ours.last_request
    store(theirs, 257, text=2)
    (explanation,) = api.explain(pb.Prompt(request_id=was_new)).explanations
    assert reasons(explanation) == [("not_stored", 256)]
    listed = {n.id: n for n in api.list_namespaces(ours.namespace_info.models[0])}
    assert [near.namespace for near in listed[ours.namespace.id].near_misses] == [
        theirs.namespace.id
    ]


def test_another_tenants_pages_appear_in_explain_but_not_as_a_near_miss_in_the_counts(
    api, engine, node
):
    theirs, ours = engine(tenant="a"), engine(tenant="b")
    store(theirs, 257)
    ours.ask(257)
    (miss,) = told(api, ours).misses
    assert (miss.reason, fields(miss)) == ("other_namespace", ["tenant"])
    (counts,) = (e["counts"] for e in node.status()["engines"] if e["name"] == ours.name)
    assert counts["tokens_missed.not_stored"] == 256
    assert not any(each.near_misses for each in api.list_namespaces(ours.namespace_info.models[0]))


def test_a_near_miss_with_other_block_hashes_is_unproven_until_tokens_are_given(api, engine):
    theirs, ours = engine(block_size=32), engine()
    store(theirs, 257)
    ours.ask(257, saves=False)
    (miss,) = told(api, ours).misses
    assert (miss.reason, miss.unproven) == ("needs_same_block_size", True)
    assert fields(miss) == ["hash_block_size"] and "may have" in miss.detail

    near, new = foreseen(api, ours, 385).misses
    assert (near.reason, near.num_tokens, near.unproven) == ("other_namespace", 256, False)
    assert (new.reason, new.num_tokens, new.unproven) == ("not_stored", 128, False)


@pytest.mark.parametrize(
    ("model", "other", "cure"),
    [
        (DENSE, {"context": "dcp 2"}, "needs_same_cp_size"),
        ([*DENSE, ModelLayer(Kind.STATE, declares_heads=False)], {"tp": 2}, "needs_same_tp_size"),
    ],
)
def test_a_miss_on_a_new_prompt_is_not_attributed_to_another_layout(
    api, engine, model, other, cure
):
    theirs, ours = engine(model), engine(model, **other)
    store(theirs, 257)
    ours.ask(385)
    assert ours.misses() == {cure: 384}
    explanation = told(api, ours)
    assert reasons(explanation) == [(cure, 256), ("not_stored", 128)]
    assert not any(miss.unproven for miss in explanation.misses)


def test_a_request_is_found_by_its_client_id_which_can_stand_in_for_its_prompt(api, engine):
    first = engine()
    first.ask(257, request_id="1_chatcmpl-7e1f-0123abcd")
    (explanation,) = api.explain(pb.Prompt(request_id="chatcmpl-7e1f")).explanations
    assert explanation.request_id == first.last_request
    by_id = pb.Prompt(request_id="7e1f")
    eventually(lambda: api.locate(by_id).locations[0].hit_tokens == 256)
    hashes = [each[:KEY_BYTES] for each in first.hashes(prompt(384))]
    by_hashes = pb.Prompt(namespace=first.namespace.id, block_hashes=hashes)
    assert reasons(api.explain(by_hashes).explanations[0]) == [("not_stored", 128)]
    assert "7e1" in admin.refused("NOT_FOUND", api.explain, pb.Prompt(request_id="7e1"))


def test_requests_are_listed_newest_first_and_each_once(api, engine):
    first, ids = engine(), []
    for text in range(7):
        first.ask(33, text)
        ids.insert(0, first.last_request)
    told(api, first)
    pages = list(api.pages(pb.ListRequestsRequest(page_size=3)))
    listed = [each.request_id for page in pages for each in page.requests]
    assert listed[:7] == ids and len(pages[0].requests) == 3
    assert listed == [each.request_id for each in api.list_requests()]


def test_bad_explain_requests_are_refused(api):
    assert "24 hours" in admin.refused("INVALID_ARGUMENT", api.summarize_misses, 25 * 3600)
    admin.refused("INVALID_ARGUMENT", api.summarize_misses, -1)
    admin.refused("INVALID_ARGUMENT", api.explain, pb.Prompt())
    admin.refused("INVALID_ARGUMENT", api.explain, pb.Prompt(request_id="a", token_ids=[1]))
    admin.refused("INVALID_ARGUMENT", api.call, pb.ListRequestsRequest(page_token="x"))
    admin.refused("NOT_FOUND", api.explain, pb.Prompt(request_id=".*"))


def test_pages_on_another_node_are_found_if_they_were_there_before(engine, tmp_path):
    with (
        find_driver("redis").servers(tmp_path, "127.0.0.1", 16 << 20) as redis,
        Nodes(tmp_path / "a") as a,
        Nodes(tmp_path / "b") as b,
    ):
        for host in (a, b):
            host.serve("8MiB", fleet=redis.url, node_name=host.dir.name)
        for host in (a, b):
            eventually(lambda host=host: admin.admin_status(host)["fleet"]["nodes"] == 2, 60)
            eventually(lambda host=host: host.status()["fleet"]["state"] == "up", 60)
        ours, twin = engine(host=a), engine(host=b)
        theirs = engine(host=b, fields={"dtype": "other"})
        store(theirs, 385)
        store(twin, 257, text=2)
        with admin.client(a) as api:
            eventually(lambda: len(list(api.list_namespaces())) == 2)
            ours.ask(513, saves=False)
            near, _ = (explanation := told(api, ours)).misses
            assert reasons(explanation) == [("other_namespace", 384), ("not_stored", 128)]
            assert fields(near) == ["dtype"] and "on node b" in near.detail

            ours.ask(385, text=2, saves=False)
            store(twin, 385, text=2)
            assert reasons(told(api, ours)) == [("other_node", 256), ("not_stored", 128)]
            assert reasons(foreseen(api, ours, 385, text=2, node="a")) == [("other_node", 384)]

            told(api, twin)
            parts = [api.summarize_misses(node=name).missed_tokens for name in "ab"]
            assert parts[0] == 512 + 384 and api.summarize_misses().missed_tokens == sum(parts)
