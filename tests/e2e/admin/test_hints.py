"""Test request hints from the real scheduler to real nodes."""

import itertools
from contextlib import ExitStack

import pytest

from ascend_store.client import Prompt
from tests.support import admin
from tests.support.metrics import scrape
from tests.support.nodes import Nodes, eventually
from tests.support.rank_models import DENSE, MODELS, ask, await_namespace
from tests.support.ranks import Engine, prompt

_texts = itertools.count(100)
ANSWER = [7] * 150


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Provide a node for each eviction policy. Only the default policy's node allows keeps."""
    with ExitStack() as stack:
        both = {}
        for eviction, max_keep in (("learned", "1h"), ("lru", 0)):
            nodes = both[eviction] = stack.enter_context(Nodes(tmp_path_factory.mktemp("pool")))
            nodes.serve("2MiB", eviction=eviction, max_keep=max_keep, metrics=0)
        yield {name: (each, stack.enter_context(admin.client(each))) for name, each in both.items()}


def hinted(nodes, engine, tokens, *actions, text=1, output=(), **own):
    """Send a request with these hints. Return its hit once the node has handled the hints."""
    actions = [(kind, "1.0", payload) for kind, payload in (*actions, ("ascend_store", own))]
    hint = engine.hints.parser.read(actions)
    hit = ask(nodes, engine, tokens, text=text, hint=hint, output=output)
    # The node replies to a lookup only after handling all earlier messages.
    ask(nodes, engine, 1, saves=False)
    return hit


def empty(nodes, client):
    for use in nodes.status()["tenants"]:
        client.evict(tenant=use["tenant"])


@pytest.mark.parametrize("name", MODELS)
def test_a_kept_turn_stays_with_its_answer_until_it_is_released(served, name):
    nodes, client = served["learned"]
    retain = ("cpu.retain", {"lease_id": "chat", "ttl_s": 600})
    with Engine(MODELS[name], [nodes], name=name, tenant=name) as engine:
        first = prompt(150)
        hinted(nodes, engine, first, retain, output=ANSWER)
        assert client.evict(tenant=name) and nodes.status()["pinned_bytes"]
        second = [*first, *ANSWER, *[8] * 40]
        assert hinted(nodes, engine, second, retain, output=ANSWER) == 288
        client.evict(tenant=name)
        assert ask(nodes, engine, [*second, *ANSWER, 9], saves=False) == 480
        hinted(nodes, engine, [1], ("cpu.release", {"lease_id": "chat"}))
        eventually(lambda: not nodes.status()["pinned_bytes"])
        client.evict(tenant=name)
        assert ask(nodes, engine, second, saves=False) == 0


def test_a_keep_expires_has_a_quota_and_yields_to_the_operators_pin(nodes):
    """This test has its own node, since its lookups would train the shared node's policy."""
    nodes.serve("2MiB", max_keep="1h", metrics=0)
    before = scrape(nodes)
    with (
        admin.client(nodes) as client,
        Engine(DENSE, [nodes], name="bounded", tenant="small") as engine,
    ):
        hinted(nodes, engine, 257, keep="50ms")
        eventually(lambda: not nodes.status()["pinned_bytes"])
        hinted(nodes, engine, 257, keep=600)
        size_bytes = nodes.status()["pinned_bytes"]
        client.set_quota("small", max_pinned_bytes=size_bytes)
        hinted(nodes, engine, 257, text=2, keep="10m")
        await_namespace(client, engine)

        def staying():
            client.evict(tenant="small")
            return [ask(nodes, engine, 257, text=text, saves=False) for text in (1, 2, 3)]

        assert staying() == [256, 0, 0]
        pin = client.pin(Prompt(model="bounded", token_ids=prompt(257, 3)), 3600)
        eventually(lambda: ask(nodes, engine, 257, text=3) is not None and staying()[2] == 256)
        assert staying() == [0, 0, 256]
        client.unpin(pin.id)
    eventually(lambda: not nodes.status()["pinned_bytes"])
    gained = {key: n - before[key] for key, n in scrape(nodes).items() if "hints" in key[0]}
    assert {key[1]: n for key, n in gained.items() if n} == {"keep": 2, "over_quota": 1}


def test_keeps_are_off_until_the_operator_allows_them(served):
    nodes, _ = served["lru"]
    with Engine(DENSE, [nodes], name="off") as engine:
        hinted(nodes, engine, 300, keep="1m")
        assert (nodes.count("hints_refused.not_allowed"), nodes.status()["pinned_bytes"]) == (1, 0)
        assert ask(nodes, engine, 300) == 288


@pytest.mark.parametrize("eviction", ["learned", "lru"])
def test_a_finished_conversation_is_evicted_first_except_for_its_shared_prefix(served, eviction):
    nodes, client = served[eviction]
    empty(nodes, client)
    system = prompt(256)
    with Engine(DENSE, [nodes], name="turns") as engine:

        def stored(tokens):
            return client.locate(Prompt(model="turns", token_ids=tokens)).locations[0].hit_tokens

        other, first = system + [1] * 129, system + [2] * 257
        for tokens in (other, first):
            ask(nodes, engine, tokens)
        await_namespace(client, engine)
        num_pages = nodes.status()["pages"]
        assert hinted(nodes, engine, first + [3] * 120, last_turn=True, output=[4] * 7) == 512
        assert nodes.status()["pages"] == num_pages
        while stored(first) > 256:
            assert stored(other) == 384
            ask(nodes, engine, 129, text=next(_texts))
        assert stored(other) == 384


@pytest.mark.parametrize("eviction", ["learned", "lru"])
def test_requests_of_one_turn_each_still_share_their_system_prompt(served, eviction):
    nodes, client = served[eviction]
    empty(nodes, client)
    with Engine(DENSE, [nodes], name="once") as engine:
        ask(nodes, engine, 129, text=2)
        await_namespace(client, engine)
        questions = [prompt(512) + [i] * 40 for i in range(4)]
        assert [hinted(nodes, engine, q, last_turn=True) for q in questions] == [0, 0, 512, 512]
        assert nodes.status()["pages"] == 1 + 4
        older = Prompt(model="once", token_ids=prompt(129, 2))
        while client.locate(older).locations[0].hit_tokens:
            ask(nodes, engine, 129, text=next(_texts))
        assert ask(nodes, engine, questions[0], saves=False) == 512


def test_a_request_that_is_not_stored_may_hit_and_leaves_no_keys(served):
    nodes, client = served["learned"]
    with Engine(MODELS["hybrid"], [nodes], name="private") as engine:
        ask(nodes, engine, 150)
        await_namespace(client, engine)
        before = nodes.count("pages_stored")
        hint = engine.hints.parser.read([("ascend_store", "1", {"store": False})])
        assert ask(nodes, engine, 400, hint=hint, output=ANSWER, request_id="secret") == 144
        eventually(lambda: nodes.count("hints_honoured.no_store") == 1)
        assert nodes.count("pages_stored") == before
        admin.refused("NOT_FOUND", client.pin, Prompt(request_id="secret"), 60)
