"""An engine can tell when it has received every invalidation that its node has sent."""

import socket
from contextlib import closing

import msgspec
import pytest

from ascend_store import Group, Kind
from ascend_store.core.namespace import Namespace
from ascend_store.core.reasons import Mode
from ascend_store.core.specs import CacheSpec
from ascend_store.ipc import socket_dir
from ascend_store.ipc.channel import Channel
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.protocol import wire
from ascend_store.settings import load_settings

NAMESPACE = Namespace.of(CacheSpec((Group(Kind.FULL, 16),), 16), "", tenant="default")


def answer_lookups(node):
    node.flush()
    while node.fill():
        for request in node.take():
            if isinstance(request, wire.LookupRequest):
                node.send(wire.LookupResult(id=request.id, prefix=b"", checkpoints=b"", num_seen=0))


@pytest.mark.parametrize("num_keys", [1, 10_000], ids=["small messages", "large messages"])
def test_an_epoch_update_queued_behind_a_full_socket_is_received(tmp_path, monkeypatch, num_keys):
    ours, theirs = socket.socketpair()
    monkeypatch.setattr(socket_dir, "connect", lambda *args, **kwargs: ours)
    node = Channel(theirs, msgspec.msgpack.Decoder(wire.Request))
    index = NodeLookupClient(load_settings({"dir": tmp_path, "lookup_timeout": 60}))

    def catch_up():
        while not index.has_caught_up(0):
            answer_lookups(node)

    with closing(node), closing(index):
        index.describe("model", "kv_both", NAMESPACE)
        catch_up()
        while not node.backlog:
            node.send(wire.PagesRemoved(keys=bytes(16 * num_keys)))
        node.send(wire.ControlUpdate(namespace=NAMESPACE.id, epoch=7, mode=Mode.ON))
        catch_up()
        assert index.take_notifications().control == (NAMESPACE.id, 7, Mode.ON)
