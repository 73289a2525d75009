"""Test SGLang's P/D transfer without SGLang, on real rooms, nodes and sockets.

NumPy arrays stand in for the KV cache.
"""

import gc
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from types import ModuleType

import msgspec
import numpy as np
import pytest

from ascend_store.core.errors import SettingsError, UnsupportedError
from ascend_store.engines.sglang.disagg import plugin, rooms, session
from ascend_store.engines.sglang.disagg.bootstrap_server import RoomServer
from ascend_store.engines.sglang.disagg.room_messages import Join, Leave, Paired, Ready, Sent
from ascend_store.engines.sglang.disagg.session import SendSession
from ascend_store.worker.devices.cpu import CpuDevice
from tests.support.nodes import Nodes, eventually
from tests.support.sglang.transfer_ranks import (
    HEADS,
    LONG_S,
    SOURCE,
    TARGET,
    Rank,
    Site,
    _rooms,
    ready,
    whole_cache,
)


class Gate(CpuDevice):
    """A device whose loads block until `is_open` is set."""

    def __init__(self):
        super().__init__(1)
        self.is_entered, self.is_open = threading.Event(), threading.Event()

    def load(self, *args):
        self.is_entered.set()
        assert self.is_open.wait(LONG_S)
        super().load(*args)


def share(buffers, rank, size):
    first = rank * HEADS // size
    return [each[:, :, first : first + max(1, HEADS // size)].copy() for each in buffers]


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("transfer") / "pool") as nodes:
        nodes.serve("16MiB")
        yield nodes


@pytest.fixture
def site(shared_node):
    with ExitStack() as stack:
        yield Site(stack, shared_node)


def finish(*exchanges):
    eventually(lambda: all(e.has_succeeded or e.has_failed for e in exchanges), LONG_S)
    assert [each.reason for each in exchanges] == [""] * len(exchanges)
    for each in exchanges:
        each.close()


def failure(*exchanges):
    eventually(lambda: all(each.has_failed for each in exchanges), LONG_S)
    (reason,) = {each.reason for each in exchanges}
    return reason


@pytest.mark.parametrize(
    ("num_writers", "num_readers"), [(1, 1), (2, 2), (1, 4), (4, 2), (8, 1), (2, 8)]
)
def test_each_reader_gets_its_own_heads_and_nothing_else(site, num_writers, num_readers):
    cache, room = whole_cache(), next(_rooms)
    blank = [np.zeros_like(each) for each in cache]
    writers = [Rank(site, share(cache, i, num_writers), i, num_writers) for i in range(num_writers)]
    readers = [Rank(site, share(blank, i, num_readers), i, num_readers) for i in range(num_readers)]
    sendings = [writer.begin(SendSession, room) for writer in writers]
    receivings = [reader.receive(room) for reader in readers]
    eventually(lambda: all(sending.paired for sending in sendings), LONG_S)
    for writer, sending in zip(writers, sendings, strict=True):
        writer.first_tokens[1] = 7
        sending.send([SOURCE[:11], None], ready, is_last=False)
        sending.send([SOURCE[11:], 1], ready, is_last=True)
    finish(*sendings, *receivings)
    for target, source in zip(blank, cache, strict=True):
        target[TARGET] = source[SOURCE]
    for rank, reader in enumerate(readers):
        assert all(map(np.array_equal, reader.buffers, share(blank, rank, num_readers)))
        assert reader.first_tokens[:, 0].tolist() == [0, 0, 7, 0]
    site.assert_nothing_left()


def test_a_prompt_larger_than_the_node_flows_through_it(site, monkeypatch):
    monkeypatch.setattr(session, "CHUNK_BYTES", 4 << 20)
    sending, receiving = site.meet(cache := whole_cache(1 << 15))
    sending.send([SOURCE, 1], ready, is_last=True)
    finish(sending, receiving)
    assert sending.num_bytes > 16 << 20
    for got, sent in zip(site.reader.buffers, cache, strict=True):
        assert np.array_equal(got[TARGET], sent[SOURCE])
    site.assert_nothing_left()


def test_a_chunk_that_can_never_fit_fails_with_that_error(site):
    sending, receiving = site.meet(whole_cache(1 << 15))
    sending.send([SOURCE[:1], None], ready, is_last=False)
    eventually(lambda: not sending._unacknowledged, LONG_S)
    site.writer.context.timeout_s = 0
    sending.send([SOURCE[1:21], None], ready, is_last=False)
    assert "its node has no room" in failure(sending, receiving)
    site.assert_nothing_left()


def test_an_abort_returns_only_once_nothing_writes_to_the_blocks(site):
    sending, receiving = site.meet(device=(gate := Gate()))
    sending.send([SOURCE, None], ready, is_last=False)
    assert gate.is_entered.wait(LONG_S)
    (aborting := threading.Thread(target=receiving.abort)).start()
    assert failure(sending) == "the decode server aborted the request"
    assert aborting.is_alive() and not receiving.has_failed
    gate.is_open.set()
    aborting.join()
    assert receiving.has_failed
    site.assert_nothing_left()


def test_pages_that_no_reader_loads_are_freed_at_their_deadline(site):
    sending, receiving = site.meet(device=(gate := Gate()))
    sending.send([SOURCE, 1], ready, is_last=True)
    eventually(
        lambda: all(owed.deadline < np.inf for owed in sending._unacknowledged.values()), LONG_S
    )
    assert site.node.status()["used_bytes"] and not sending.has_succeeded
    sending.check_timeouts(max(owed.deadline for owed in sending._unacknowledged.values()) + 1)
    assert failure(sending).startswith("handover_late: the decode server did not take its pages")
    # Otherwise the copy that has already begun might finish in time.
    eventually(lambda: receiving.reason, LONG_S)
    gate.is_open.set()
    assert failure(receiving) == sending.reason
    site.assert_nothing_left()


def test_a_side_whose_peer_never_joins_times_out(site):
    rank = Rank(site, whole_cache())
    assert "no decode server was ready" in failure(rank.begin(SendSession, next(_rooms), wait_s=0))
    assert "did not get this request" in failure(rank.receive(next(_rooms), wait_s=0))
    site.assert_nothing_left()


def test_a_request_that_the_engine_drops_silently_fails_the_other_side(site):
    room, user = next(_rooms), Gate()
    Rank(site, whole_cache()).begin(SendSession, room, user=user)
    receiving = Rank(site, whole_cache()).receive(room)
    del user
    gc.collect()
    assert failure(receiving) == "the prefill server abandoned the request"


def test_caches_of_other_shapes_are_refused(site):
    room = next(_rooms)
    sending = Rank(site, whole_cache(8)).begin(SendSession, room)
    reason = failure(sending, Rank(site, whole_cache(16)).receive(room))
    assert reason.startswith("the prefill server and the decode server differ in kv (36 bytes")


@pytest.mark.parametrize(
    ("ids", "reason"),
    [(SOURCE[1:], "has [29, 1] blocks"), (SOURCE + 8, "outside its buffers"), (-SOURCE, "outside")],
)
def test_blocks_that_do_not_fit_are_refused(site, ids, reason):
    sending, receiving = site.meet()
    sending.send([ids, 1], ready, is_last=True)
    assert reason in failure(sending, receiving)
    assert not any(each.any() for each in site.reader.buffers)


@pytest.mark.parametrize(
    ("where", "reason"),
    [({"first": 29, "count": 2}, "not asked for"), ({"first": 0, "count": 2}, "pages are gone")],
)
def test_a_chunk_out_of_range_or_not_in_the_pool_writes_nothing(site, where, reason):
    sending, receiving = site.meet()
    receiving.on_message(Sent(writer=0, readers=[0], key=bytes(16), group=0, **where))
    assert reason in failure(sending, receiving)
    assert not any(each.any() for each in site.reader.buffers)


def test_two_nodes_with_no_backend_fail_the_transfer_with_that_error(site, node):
    sending, receiving = site.meet(node=node)
    sending.send([SOURCE, 1], ready, is_last=True)
    assert "need a backend in common" in failure(sending, receiving)
    site.assert_nothing_left()


def test_a_prefill_server_that_never_replies_times_out(site):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        site.port = mute.getsockname()[1]
        receiving = Rank(site, whole_cache(), timeout_s=0.3).receive(1)
        eventually(lambda: receiving.has_failed, LONG_S)
    assert f"the prefill server at 127.0.0.1:{site.port}" in receiving.reason


def join(is_decode, rank=0, size=1, room="1", ticket=1):
    return Join(
        id=ticket,
        room=room,
        is_decode=is_decode,
        rank=rank,
        size=size,
        location_id="",
        compat_fields={},
    )


def framed(message):
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "little") + body


def heard_until_closed(port, data):
    with socket.create_connection(("127.0.0.1", port), LONG_S) as sock:
        sock.sendall(data)
        heard = b""
        with suppress(ConnectionResetError):
            while more := sock.recv(4096):
                heard += more
    return heard


def test_an_unresponsive_rank_fails_its_room():
    relay = RoomServer("127.0.0.1", 0, 0.2, LONG_S)
    try:
        heard = heard_until_closed(relay.port, framed(join(is_decode=True)))
        assert b"the decode server has not answered for 0.2 s" in heard
        with pytest.raises(SettingsError, match="cannot listen on the bootstrap port"):
            RoomServer("127.0.0.1", relay.port, 1, 1)
    finally:
        relay.close()


@pytest.mark.parametrize(
    "data",
    [b"GET /health HTTP/1.1\r\n\r\n", framed({"type": "Join"}), framed(join(True, rank=1))],
    ids=["http", "malformed", "rank"],
)
def test_a_bad_client_is_disconnected_without_affecting_others(site, data):
    sending, receiving = site.meet()
    assert heard_until_closed(site.port, data) == b""
    sending.send([SOURCE, 1], ready, is_last=True)
    finish(sending, receiving)


class Line:
    def __init__(self):
        self.heard = []

    def send(self, message):
        self.heard.append(message.reason if isinstance(message, Leave) else type(message))


class Hall(rooms.Rooms):
    def __init__(self):
        super().__init__(10, lambda: self.now)
        self.now = 0

    def enter(self, is_decode, *seat, **given):
        self.on_message(line := Line(), join(is_decode, *seat, **given))
        if is_decode:
            self.on_message(line, Ready(id=1, num_cached_tokens=0, counts=[]))
        return line


def test_one_ranks_failure_reaches_all_the_others_even_those_that_join_later():
    hall = Hall()
    lines = [hall.enter(False, 0, 2), hall.enter(False, 1, 2), hall.enter(True, 0, 2)]
    hall.drop(lines[1], "is gone")
    lines.append(hall.enter(True, 1, 2))
    assert [line.heard for line in lines] == [["the prefill server is gone"]] * 4
    assert not hall


def test_a_room_serves_one_request_at_a_time_and_then_the_next():
    hall = Hall()
    old = [hall.enter(False), hall.enter(True)]
    (refusal,) = hall.enter(True).heard
    assert "another request is using this bootstrap_room" in refusal
    hall.on_message(old[1], Leave(id=1))
    new = [hall.enter(True), hall.enter(False)]
    hall.on_message(old[0], Leave(id=1, reason="late"))
    assert [line.heard for line in (*old, *new)] == [[Paired, "late"], [Paired], [Paired], [Paired]]
    hall.on_message(new[0], Leave(id=1, reason="failed"))
    assert [hall.enter(False).heard, hall.enter(True).heard] == [[Paired], [Paired]]


def test_rooms_are_bounded_and_failures_are_forgotten(monkeypatch):
    monkeypatch.setattr(rooms, "MAX_ROOMS", 2)
    hall = Hall()
    for room in "abc":
        hall.drop(hall.enter(False, room=room), "is gone")
    assert [bool(hall.enter(True, 0, 2, room=room).heard) for room in "abc"] == [False, True, True]
    hall.now = 11
    assert hall.enter(True, 1, 2, room="b").heard == []
    assert hall.enter(True, room="d").heard == ["over 2 rooms are open"]


def test_an_incompatible_sglang_is_refused_with_the_names_that_it_lacks(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "sglang", sglang := ModuleType("sglang"))
    sglang.__version__ = "0.9.0"
    plugin.register()
    assert "ascend_store is not available: SGLang 0.9.0 lacks srt.plugins" in caplog.text
    with pytest.raises(UnsupportedError, match=r"0\.9\.0, which lacks .*BaseKVSender\.init"):
        plugin.backend_classes()
