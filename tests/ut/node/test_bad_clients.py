from contextlib import closing

import msgspec
import pytest

from ascend_store.core.pages import PageOwner
from ascend_store.ipc import socket_dir
from ascend_store.pool_client.connection import Connection
from ascend_store.pool_client.transfer_client import NodeTransferClient
from ascend_store.protocol import wire
from tests.support.fakes.memory_tier import PAGE, chain, lookup, write
from tests.support.nodes import Nodes, eventually
from tests.support.single_page import KEY, get, put


@pytest.fixture(scope="module")
def bystander(tmp_path_factory):
    """Provide a node, and a well-behaved client that has stored a page on it."""
    with Nodes(tmp_path_factory.mktemp("pool")) as node:
        node.serve()
        with closing(NodeTransferClient(node.settings())) as memory:
            put(memory)
            eventually(lambda: node.status()["pages"])
            yield node, memory


def framed(message):
    body = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "little") + body


def in_epoch(epoch):
    return msgspec.structs.replace(lookup([KEY]), owner=PageOwner("ns", epoch=epoch))


@pytest.mark.parametrize(
    ("sent", "error"),
    [
        (framed(b"\xc1garbage"), "malformed"),
        (framed(b"\x91" * 100_000), "malformed"),
        (framed({"type": "Teleport"}), "malformed"),
        (framed({"type": "Read", "runs": 5}), "malformed"),
        ((1 << 31).to_bytes(4, "little"), "the limit is 16777216"),
        (framed(wire.Hello()), "out of turn"),
        (framed(lookup([b"short"])), "16 bytes each"),
        (framed(lookup([KEY, KEY])), "comes twice"),
        (framed(in_epoch(1 << 60)), "malformed owner"),
        (framed(write(chain("many", 257))), "the limit is 256"),
        (framed(write([KEY], shard=2, num_shards=2)), "shard 2 of 2"),
        (framed(write([KEY], size=0)), "malformed"),
        (framed(write([KEY], size=63)), "malformed"),
        (framed(write([KEY], size=1 << 60)), "malformed"),
        (framed(write([])), "no pages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_fails_only_its_sender(bystander, sent, error):
    node, memory = bystander
    with closing(Connection(node.dir, 5)) as connection:
        eventually(lambda: node.status()["leased_bytes"] == 0)
        connection.call(write(chain("leased", 1)))
        connection.channel.sock.sendall(sent)
        eventually(lambda: connection.pump() or connection.refusal)
        assert error in connection.refusal
        assert node.status()["leased_bytes"] == PAGE  # The client might still be copying.
    eventually(lambda: node.status()["leased_bytes"] == 0)
    assert get(memory) == b"hello"


def test_a_client_that_reads_no_replies_blocks_no_other_client(bystander):
    node, memory = bystander
    with closing(socket_dir.connect(node.dir)) as deaf:
        deaf.settimeout(0.5)
        deaf.sendall(framed(wire.Hello()))
        with pytest.raises(TimeoutError):
            for _ in range(10_000):
                deaf.sendall(framed(lookup([bytes(16 * 10_000)])))
        assert get(memory) == b"hello"
