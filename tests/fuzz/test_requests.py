"""Whatever one client sends, the node survives and another client's pages stay correct."""

import ctypes
from contextlib import contextmanager

import msgspec
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ascend_store.core.keys import KeyScope
from ascend_store.core.pages import IN_TRANSIT, PageOwner
from ascend_store.protocol import wire
from ascend_store.protocol.hints import Hint
from ascend_store.v1 import admin_pb2 as pb
from tests.fuzz import model
from tests.fuzz.mutations import damaged, examples, mutated, plain
from tests.fuzz.node import CAPACITY_BYTES, Node
from tests.support.clients import payload

OURS, THEIRS = model.chain("ours"), model.chain("theirs")
RANK = wire.DirectRankStatus(engine="engine", name="a dict", state="up", get_bytes_per_s=1000)


def turn(chain):
    """Return the messages of one request.

    The request writes only its own pages, since any client of a node can write to any key.
    """
    messages = [model.lookup(OURS, "other"), model.lookup(chain)]
    for number, pages in enumerate(model.pages(chain), 1):
        for shard in (0, 1):
            write = wire.WriteLeaseRequest(id=10 * number + shard, pages=pages, shards=[shard])
            messages += [write, wire.EndLease(id=write.id, commit=True)] if number < 3 else [write]
    messages += [
        wire.EndLease(id=30, commit=True),
        wire.EndLease(id=31, commit=True),
        model.report(chain),
    ]
    messages += [
        wire.ReadLeaseRequest(id=40, runs=model.pages(OURS), every_page=True),
        wire.EndLease(id=40),
    ]
    messages += [
        wire.ReadLeaseRequest(id=41, runs=model.pages(chain)[:1], wait_s=1.0),
        model.hinted(chain),
    ]
    return [*messages, model.hinted(OURS, Hint(releases=("name",), is_last_turn=True))]


def hand_over(chain):
    """Return the messages of P/D transfers: ordinary pages, and then pages in transit.

    Some of the pages in transit are never loaded.
    """
    first, _, last = (pages._replace(owner=PageOwner(IN_TRANSIT)) for pages in model.pages(chain))
    first = first.sliced(0, 1)
    return [
        wire.CreateHold(name="ordinary", runs=model.pages(THEIRS), ttl_s=600.0),
        model.lookup(THEIRS, is_repeat=True),
        wire.CreateHold(name="far", runs=[first], ttl_s=600.0),
        wire.CreateHold(name="near", runs=[first, last], ttl_s=600.0, to_backend=False),
        wire.RenewHold(name="far", ttl_s=300.0),
        wire.WriteLeaseRequest(id=50, pages=first, shards=[0, 1]),
        wire.WriteLeaseRequest(id=51, pages=last, shards=[0, 1]),
        wire.EndLease(id=50, commit=True),
        wire.ReadLeaseRequest(id=52, runs=[first]),
        wire.ReleaseHold(name="far"),
        wire.EndLease(id=52),
        wire.EndLease(id=51, commit=True),
        wire.ReleaseHold(name="ordinary"),
    ]


SESSION = [
    plain(message)
    for message in (
        model.describe(),
        RANK,
        *turn(THEIRS),
        *hand_over(model.chain("in transit")),
        model.lookup(THEIRS, "again", direct_engine="engine"),
        wire.ProxyReply(id=1, layout_entries=((model.SHARDS.layout_entry, 5),)),
    )
]


@st.composite
def sessions(draw):
    """Generate a valid session in which a few messages are changed, repeated or left out."""
    session = list(SESSION)
    for _ in range(draw(st.integers(1, 2))):
        kind = draw(st.sampled_from(sorted({message["type"] for message in SESSION})))
        at = draw(st.sampled_from([i for i, each in enumerate(SESSION) if each["type"] == kind]))
        to = draw(st.sampled_from([at, at, *range(len(session))]))
        session[to] = draw(mutated(SESSION[at]))
    return session


@contextmanager
def beside_a_bystander(**options):
    with Node(**options) as node:
        bystander = node.connect()
        bystander.send(model.describe())
        assert all(bystander.save(pages, payload) for pages in model.pages(OURS))
        yield (client := node.connect())
        for pages in model.pages(OURS):
            bystander.load(pages, payload)  # they may have been evicted, or invalidated
        client.close()

        fresh = model.chain("fresh")
        (found,) = [
            reply
            for reply in bystander.send(model.lookup(fresh))
            if isinstance(reply, wire.LookupResult)
        ]
        assert found.error is None
        fresh = model.chain("fresh", KeyScope(model.NAMESPACE, model.SHARDS.id, epoch=found.epoch))
        for pages in model.pages(fresh):
            assert bystander.save(pages, payload) and bystander.load(pages, payload)
        bystander.send(model.report(fresh))
        status = bystander.send(wire.StatusRequest())[-1].status
        assert (status["leased_bytes"], status["queues"]["leases"]) == (0, 0)
        assert node.server.node.memory.store.in_transit_bytes == 0
        for method in ("GetStatus", "ListRequests", "ListPages", "SummarizeMisses"):
            assert not node.admin(method, getattr(pb, f"{method}Request")()).code


def scribble(client, message, replies):
    """Overwrite all memory leased to a write, which shows whether another client also has it."""
    for grant in replies:
        if isinstance(grant, wire.LeaseGrant) and grant.offsets and message["type"] == "Write":
            size = msgspec.convert(message, wire.WriteLeaseRequest).pages.shape.size_bytes
            for offset in set(np.frombuffer(grant.offsets, np.int64).tolist()) - {wire.SKIP}:
                assert 0 <= offset <= CAPACITY_BYTES - size
                ctypes.memset(client.node.mapping.address + offset, 0xEE, size)


def play(session, **options):
    with beside_a_bystander(**options) as client:
        for message in session:
            replies = client.send(message)
            if any(isinstance(reply, wire.Refused) for reply in replies):
                break
            scribble(client, message, [each for each in replies if each.id == message.get("id")])
    return client.replies


def test_the_valid_session_reaches_its_last_message():
    replies = play(SESSION)
    assert [bool(each.offsets) for each in replies if isinstance(each, wire.LeaseGrant)] == [
        True
    ] * 11
    assert "unrequested" in replies[-1].error


@examples(120)
@given(sessions(), st.booleans(), st.sampled_from(["learned", "lru"]))
def test_malformed_messages_harm_neither_the_node_nor_another_client(
    session, has_backend, eviction
):
    play(session, has_backend=has_backend, eviction=eviction)


def _framed(message):
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "little") + body


@examples(30)
@given(st.sampled_from([_framed(each) for each in SESSION]).flatmap(damaged))
def test_damaged_bytes_harm_neither_the_node_nor_another_client(data):
    with beside_a_bystander() as client:
        client.send_raw(data)
