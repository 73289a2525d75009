"""Whatever a node replies, the engine gets a valid hit or a miss, and never a stray address."""

import os
import socket
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ascend_store.core.jobs import JobOutcome
from ascend_store.core.layouts import decode, layer_id
from ascend_store.core.pages import LayoutCompatKey, Tier
from ascend_store.core.reasons import PoolError
from ascend_store.features.kv_events.tracker import KVEventTracker
from ascend_store.ipc import socket_dir
from ascend_store.ipc.shared_memory import memory_file
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.protocol import wire
from ascend_store.scheduler.request import RequestInfo
from ascend_store.scheduler.save_plan import SavePolicy
from ascend_store.scheduler.store_scheduler import StoreScheduler
from ascend_store.settings import Settings
from tests.fuzz import model
from tests.fuzz.mutations import examples, mutated, plain
from tests.support.fakes.scheduler_engine import FakeBlocks
from tests.support.nodes import eventually

CAPACITY_BYTES = 1 << 20
SETTINGS = Settings(autostart=False, lookup_timeout=60, transfer_timeout=60)
CHAIN = model.chain("a")
PAGES = model.pages(CHAIN)[0]
FOUND = wire.LookupResult(
    prefix=b"\0\1\0\3\0\3\2",
    checkpoints=bytes(6) + b"\3",
    num_seen=3,
    speeds={Tier.DISK: 1e9, Tier.BACKEND: 1e9},
    layouts=[model.OTHER_SHARDS.layout_entry.layout],
    layout_indices=bytes(3) + b"\1" * 11,
    incompatible_layouts=[LayoutCompatKey("other")],
)
GRANT = wire.LeaseGrant(offsets=(np.arange(3) * PAGES.shape.size_bytes).tobytes())
WELCOME = wire.Welcome(capacity_bytes=CAPACITY_BYTES, embedded=False)
NOTICES = [
    wire.MemoryReady(size_bytes=CAPACITY_BYTES),
    wire.PagesRemoved(keys=PAGES.keys),
    wire.ControlUpdate(namespace=model.NAMESPACE.id, epoch=0, mode=wire.Mode.ON),
    wire.HoldDelivered(name="r"),
    wire.InProgress(),
]


def in_place_of(sound):
    """Generate a mutation of the valid reply, or a reply of another type."""
    others = st.sampled_from([plain(each) for each in (FOUND, GRANT, WELCOME, *NOTICES)])
    return st.one_of(*[mutated(plain(sound))] * 2, others, others.flatmap(mutated))


@contextmanager
def node_that_says(first, instead_of):
    """Run a fake node that sends `first` once, before its valid reply to `instead_of`."""
    ours, theirs = socket.socketpair()
    memory = memory_file("fuzz", CAPACITY_BYTES)

    def send(reply, request_id, descriptors=()):
        if isinstance(reply, dict) and reply.get("id") == 0:
            reply = reply | {"id": request_id}
        body = msgspec.msgpack.encode(reply)
        socket.send_fds(theirs, [len(body).to_bytes(4, "little") + body], descriptors)

    def serve():
        lies = [first]
        with theirs, theirs.makefile("rb") as stream, suppress(OSError):
            while size := int.from_bytes(stream.read(4), "little"):
                request = msgspec.msgpack.decode(stream.read(size), type=wire.Request)
                if isinstance(request, instead_of) and lies:
                    send(lies.pop(), request.id)
                if isinstance(request, wire.Hello):
                    send(plain(WELCOME), request.id, [memory])
                elif isinstance(request, wire.LookupRequest):
                    send(plain(FOUND), request.id)
                elif isinstance(request, wire.ReadLeaseRequest | wire.WriteLeaseRequest):
                    runs = (
                        request.runs
                        if isinstance(request, wire.ReadLeaseRequest)
                        else [request.pages]
                    )
                    count = sum(run.num_pages for run in runs)
                    send(plain(wire.LeaseGrant(offsets=bytes(8 * count))), request.id)

    (thread := threading.Thread(target=serve)).start()
    connections = [ours, *[ConnectionRefusedError] * 100]
    with ExitStack() as stack, mock.patch.object(socket_dir, "connect", side_effect=connections):
        for end in (lambda: os.close(memory), thread.join, ours.close):
            stack.callback(end)
        yield


def hit_after(reply, hold_hits=False):
    with node_that_says(reply, wire.LookupRequest), closing(NodeLookupClient(SETTINGS)) as pool:
        blocks, events = FakeBlocks(1000), KVEventTracker(model.SPEC, Tier.DISK, lambda: 0)
        store = StoreScheduler(model.SPEC, model.SHARDS, pool, blocks, plugins=[events])
        store.reserve_hits = hold_hits
        source = mock.Mock(block_hashes=CHAIN.hashes)
        size = model.NUM_TOKENS
        prompt = RequestInfo("r", model.SCOPE, CHAIN.hashes, size, size, event_source=source)
        hit = eventually(lambda: store.get_num_new_matched_tokens(prompt, 0)).num_tokens
        store.update_state_after_alloc("r", hit, model.table, model.table, SavePolicy())
        for step in (store.poll_node, lambda: store.on_tokens_scheduled("r", size), lambda: None):
            step()
            for job in store.take_jobs():
                for run in job.runs if job.is_load else ():
                    assert_loads_every_layer(run)
                store.update_from_outcomes([JobOutcome(job.id, None)] * 2)
        store.request_finished("r", size)
        assert hit in range(0, size, 64) and not (blocks.held and not len(store.jobs))
    return hit


def assert_loads_every_layer(run):
    """Check that every layer is loaded.

    A rank with no shard to read would report its load as done.
    """
    bands = decode(run.plan.shapes[0].layout).ranges(run.plan.is_checkpoint)
    names = [name for band in bands for section in band.sections for name, _ in section.layers]
    assert all(run.plan.shards) and names == [layer_id("ab"[run.plan.is_checkpoint])]


def lease_after(reply, is_write):
    with (
        node_that_says(reply, wire.ReadLeaseRequest | wire.WriteLeaseRequest),
        closing(NodeTransferClient(SETTINGS)) as pool,
    ):
        with suppress(PoolError), (pool.write if is_write else pool.read)(PAGES, [1]) as lease:
            start, size = pool._attachment._mapping.address, PAGES.shape.sizes[1] - 64
            addresses = lease.addresses[:, 0].tolist()
            assert 1 <= len(addresses) <= PAGES.num_pages
            for at in addresses:
                assert start < at <= start + CAPACITY_BYTES - size or (is_write and not at)
            return len(addresses)
        return 0


def test_valid_replies_give_a_hit_and_a_lease():
    assert hit_after(plain(FOUND)) == hit_after(plain(FOUND), hold_hits=True) == 448
    assert lease_after(plain(GRANT), False) == lease_after(plain(GRANT), True) == 3


def _offsets(*offsets):
    return {"offsets": np.array(offsets).tobytes()}


@pytest.mark.parametrize(
    "change",
    [
        {"prefix": FOUND.prefix[:-1]},
        {"prefix": b"\0\1\0\4\0\3\2"},
        {"speeds": {Tier.BACKEND: 0.0}},
        {"written_as": b"\2" * 14},
        {"layouts": [b"garbage"]},
        {"layouts": [model.OTHER_SHARDS.layout_entry.layout.replace(layer_id("a"), layer_id("c"))]},
        plain(GRANT),
    ],
)
def test_a_malformed_reply_to_a_lookup_is_a_miss(change):
    assert hit_after(plain(FOUND) | change) == 0


@pytest.mark.parametrize(
    "change",
    [_offsets(CAPACITY_BYTES - 64), _offsets(-2), _offsets(0, 0, 0, 0), {"offsets": b"\0"}],
)
def test_a_grant_of_anything_but_the_requested_pages_in_the_nodes_memory_is_rejected(change):
    assert lease_after(plain(GRANT) | change, False) == 0
    assert lease_after(plain(GRANT) | change, True) == 0


@examples(300)
@given(in_place_of(FOUND), st.booleans())
def test_any_lookup_reply_gives_a_valid_hit_or_a_miss(reply, hold_hits):
    hit_after(reply, hold_hits)


@examples(100)
@given(in_place_of(GRANT), st.booleans())
def test_any_lease_reply_gives_a_valid_lease_or_a_failure(reply, is_write):
    lease_after(reply, is_write)
