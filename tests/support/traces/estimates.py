"""Replays traces with a client that describes itself and reports its requests as engines do."""

from contextlib import closing

from ascend_store.core.layouts import LayerRange, Layout, ShardSection
from ascend_store.core.namespace import NamespaceInfo
from ascend_store.core.pages import LayoutEntry
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.features.capacity.replay import Replay, ReplayEngine, SimulatedNode
from ascend_store.features.capacity.workload_sampler import WorkloadSampler
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire
from ascend_store.protocol.request_stats import RequestStats
from ascend_store.utils.allocator import GRAIN
from tests.support.traces.replays import RealNode


def description(engine=ReplayEngine()):  # noqa: B008, a tuple
    def bands(group, size_bytes):
        section = ShardSection(group, ((b"layer", size_bytes - HEADER_BYTES),))
        return (LayerRange(1, (section,)),) if size_bytes else ()

    groups = [Group(Kind.FULL, engine.block_tokens)]
    groups += [Group(Kind.STATE, engine.block_tokens)] if engine.checkpoint_bytes else []
    layout = Layout(bands(0, engine.page_bytes), bands(1, engine.checkpoint_bytes))
    spec, name = CacheSpec(tuple(groups), engine.block_tokens), "0" * 32
    namespace_info = NamespaceInfo(
        name, "default", bytes(16), spec, LayoutEntry(layout.encode(), tuple(map(len, layout)))
    )
    return wire.EngineInfo(
        model="trace", role="", namespace=name, fields={}, namespace_info=namespace_info
    )


def renumbered(requests):
    """Renumber the blocks as `record` does, so that no key depends on the tests run before."""
    ids = {}

    def numbers(blocks):
        return [ids.setdefault(block, len(ids)) for block in blocks]

    return [
        r._replace(hash_ids=numbers(r.hash_ids), output_ids=numbers(r.output_ids)) for r in requests
    ]


def play(node, requests, engine, report):
    """Replay and report the requests. `node.asking` has the current one's id and length."""
    player = Replay(node, engine)
    for number, request in enumerate(requests):
        node.asking = str(number), request.input_length
        player.play(request)
        local = request.local_blocks * engine.block_tokens
        report(wire.StatsReport(counts={}, requests=[RequestStats(*node.asking, local, (), ())]))
    return player.counts


class _Real(RealNode):
    def lookup(self, request, now_s):
        request.request_id, request.num_tokens = self.asking
        return super().lookup(request, now_s)


def play_to(nodes, requests):
    with closing(Connection(nodes.dir, timeout_s=60)) as connection:
        connection.channel.send(description())
        tally = play(_Real(connection), requests, ReplayEngine(), connection.channel.send)
        return tally, connection.call(wire.StatusRequest()).status


class _Simulated(SimulatedNode):
    def __init__(self, capacity_bytes, eviction, engine):
        super().__init__(capacity_bytes, eviction)
        self.sampler, self.engine_info = WorkloadSampler(self.tier), description(engine)

    def lookup(self, request, now_s):
        request.request_id, request.num_tokens = self.asking
        found = super().lookup(request, now_s)
        self.sampler.on_lookup(self.engine_info, request)
        return found

    def write(self, pages):
        taken = super().write(pages)
        self.sampler.on_save(pages)
        return taken


def estimate(requests, num_blocks, eviction, engine=ReplayEngine(asks_for_all=True)):  # noqa: B008
    """Replay in this process. Return the counts, and the estimated hit rates by memory factor."""
    node = _Simulated(num_blocks * GRAIN, eviction, engine)
    tally = play(
        node, requests, engine, lambda report: node.sampler.on_report(node.engine_info, report)
    )
    return tally, rates(node.sampler.status())


def rates(status):
    return {size["memory_factor"]: size["hit_rate"] for size in status["estimates"]["sizes"]}
