"""Replays traces on a real node."""

from contextlib import closing

from ascend_store.features.capacity.replay import Replay, ReplayEngine
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire


class RealNode:
    """A client that takes leases as an engine does, and copies nothing."""

    def __init__(self, connection):
        self.connection = connection

    def lookup(self, request, now_s):
        request.wait_s = 60
        return self.connection.call(request)

    def read(self, pages):
        return self._lease(wire.ReadLeaseRequest(runs=[pages], wait_s=60))

    def write(self, pages):
        return self._lease(wire.WriteLeaseRequest(pages=pages, shards=[0], wait_s=60))

    def report_answer(self, request_id, answer):
        self.connection.channel.send(wire.StatsReport(counts={}, answers=[(request_id, answer)]))

    def _lease(self, request):
        grant = self.connection.call(request)
        self.connection.channel.send(wire.EndLease(id=request.id, commit=True))
        return len(grant.offsets) // 8


def replay_on(nodes, requests):
    """Replay the requests as fast as the node replies, and return the counts."""
    with closing(Connection(nodes.dir, timeout_s=60)) as connection:
        player = Replay(RealNode(connection), ReplayEngine())
        for request in requests:
            player.play(request)
    return player.counts
