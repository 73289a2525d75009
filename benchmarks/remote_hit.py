"""Measures the overhead of `hit` with the pages in another process's Mooncake segment."""

import itertools

from benchmarks.hit import KV_BYTES, PEER, PROMPTS, engines, first_token, forget, overhead
from benchmarks.measure import Row, medians, memcpy
from tests.support.nodes import Nodes
from tests.support.vllm.engine import connector


def run(folder):
    with Nodes(folder / "pool") as nodes, engines(folder, 8 * KV_BYTES, 0) as (url, start):
        nodes.serve(memory="512MiB", backend=url)
        ours, peer = start("ours", connector(nodes.dir)), start("peer", PEER)
        for engine, prompt in itertools.product((ours, peer), PROMPTS):
            engine.call(first_token, prompt, 0)
            forget(engine)
            nodes.settled()
        our_turns, peers_turns = itertools.cycle(PROMPTS), itertools.cycle(PROMPTS)

        def from_the_backend():
            """Time a hit on the next of three prompts. The node has room for less than two."""
            fetched = nodes.count("pages_fetched.backend")
            seconds = overhead(ours, next(our_turns))
            assert nodes.count("pages_fetched.backend") == fetched + 16
            return seconds

        times = medians(
            21,
            memcpy=memcpy(KV_BYTES),
            ours=from_the_backend,
            peer=lambda: overhead(peer, next(peers_turns)),
        )
    yield Row("remote hit overhead", times["ours"] / times["memcpy"], "x memcpy")
    yield Row(
        "remote hit overhead, MooncakeStoreConnector", times["peer"] / times["memcpy"], "x memcpy"
    )
    yield Row("remote hit overhead", times["ours"] / times["peer"], "x the peer", at_most=0.6)
