"""Test the limits on what a slow node, or one that fails to start, can cost an engine."""

import time
from contextlib import closing
from itertools import pairwise

import pytest

from ascend_store.core.lookup import LookupRequest
from ascend_store.core.reasons import Reason
from ascend_store.ipc.channel import Channel
from ascend_store.pool_client import embedded_node, transfer_client
from ascend_store.pool_client.connection import MAX_UNACKNOWLEDGED, Connection
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.pool_client.runtime import ClientRuntime
from ascend_store.scheduler.pending_lookup import BRIEF_WAIT_S
from tests.support.nodes import eventually
from tests.support.single_page import KEY, failure, put


def test_no_step_waits_for_a_lookup_behind_one_that_is_overdue(node, monkeypatch):
    question = LookupRequest(prefix=KEY, keys_per_page=1, checkpoints=b"")
    with closing(NodeLookupClient(node.settings(lookup_timeout=60))) as index:
        with node.stalled(), monkeypatch.context() as patch:
            index.start_lookup(question)
            time.sleep(2 * BRIEF_WAIT_S)
            patch.setattr(Connection, "wait", lambda *_: pytest.fail("it waits"))
            behind = index.start_lookup(question)
            assert index.poll_lookup(behind, 60) is None
        assert eventually(lambda: index.poll_lookup(behind, 0)).prefix == b"\0"
        # The client waits for lookups again.
        assert index.poll_lookup(index.start_lookup(question), 60).prefix == b"\0"


def test_a_burst_of_lookups_is_paced_and_a_refresh_overtakes_it(node, monkeypatch):
    def start(**fields):
        lookup = LookupRequest(prefix=KEY, keys_per_page=1, checkpoints=b"", **fields)
        return index.start_lookup(lookup)

    sent, queue = [], Channel.queue
    with closing(NodeLookupClient(node.settings(lookup_timeout=60))) as index:
        index.attach()
        with node.stalled():
            monkeypatch.setattr(Channel, "queue", lambda c, m: sent.append(m.id) or queue(c, m))
            *burst, abandoned = [start() for _ in range(500)]
            refresh = start(is_refresh=True)
            index.end_ticket(abandoned)
            assert sent == [*burst[:MAX_UNACKNOWLEDGED], refresh]
        eventually(lambda: index.poll_lookup(burst[-1], 0))
        assert sent[MAX_UNACKNOWLEDGED + 1 :] == burst[MAX_UNACKNOWLEDGED:]
        assert all(index.poll_lookup(ticket, 0) for ticket in burst)
        assert not index._connection._unanswered, "the node would soon count as late"


def test_a_batch_of_lookups_is_one_write_to_the_socket(node, monkeypatch):
    writes, flush = [], Channel.flush
    with closing(NodeLookupClient(node.settings(lookup_timeout=60))) as index:
        index.attach()
        monkeypatch.setattr(Channel, "flush", lambda *args: writes.append(flush(*args)))
        with index.batch():
            for _ in range(10):
                lookup = LookupRequest(prefix=KEY, keys_per_page=1, checkpoints=b"")
                ticket = index.start_lookup(lookup)
                assert index.poll_lookup(ticket, 60) is None
        assert sum(writes) == 1
        eventually(lambda: index.poll_lookup(ticket, 0))


def test_a_node_that_fails_to_start_is_retried_with_backoff(nodes, monkeypatch):
    attempts = []
    monkeypatch.setattr(embedded_node, "start", lambda *_: attempts.append(now))
    settings, runtime = nodes.settings(transfer_timeout=3), ClientRuntime(clock=lambda: now)
    with closing(transfer_client.NodeTransferClient(settings, runtime=runtime)) as memory:
        for now in range(1000):  # noqa: B007, since the clock reads it
            assert failure(put, memory) == Reason.NODE_DOWN
    pauses = [later - earlier - 3 for earlier, later in pairwise(attempts)]
    assert pauses == [5, 10, 20, 40, 80, 160, 300, 300]
