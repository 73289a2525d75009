"""Test the limits on what a slow node, or one that fails to start, can cost an engine."""

import time
from contextlib import closing
from itertools import pairwise

import pytest

from ascend_store.core.lookup import LookupRequest
from ascend_store.core.reasons import Reason
from ascend_store.pool_client import embedded_node, transfer_client
from ascend_store.pool_client.connection import Connection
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


def test_a_node_that_fails_to_start_is_retried_with_backoff(nodes, monkeypatch):
    attempts = []
    monkeypatch.setattr(embedded_node, "start", lambda *_: attempts.append(now))
    settings, runtime = nodes.settings(transfer_timeout=3), ClientRuntime(clock=lambda: now)
    with closing(transfer_client.NodeTransferClient(settings, runtime=runtime)) as memory:
        for now in range(1000):  # noqa: B007, since the clock reads it
            assert failure(put, memory) == Reason.NODE_DOWN
    pauses = [later - earlier - 3 for earlier, later in pairwise(attempts)]
    assert pauses == [5, 10, 20, 40, 80, 160, 300, 300]
