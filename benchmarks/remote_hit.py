"""Measures the overhead of `hit` with the pages in another process's Mooncake segment."""

import itertools

from benchmarks.hit import KV_BYTES, PEER, PROMPTS, engines, first_token, forget, overhead
from benchmarks.measure import Row, medians, memcpy
from tests.support.nodes import Nodes
from tests.support.vllm.engine import connector


def compute_prompts(engine, settle=lambda: None):
    for prompt in PROMPTS:
        engine.call(first_token, prompt, 0)
        forget(engine)
        settle()


def backend_hit_timer(engine, nodes):
    """Store three prompts, and return a timer of a hit on the next of them. The node must have room
    for less than two, so that every page comes from the backend.
    """
    compute_prompts(engine, nodes.settled)
    turns = itertools.cycle(PROMPTS)

    def timer():
        fetched = nodes.count("pages_fetched.backend")
        seconds = overhead(engine, next(turns))
        assert nodes.count("pages_fetched.backend") == fetched + 16
        return seconds

    return timer


def run(folder):
    with Nodes(folder / "pool") as nodes, engines(folder, 8 * KV_BYTES, 0) as (url, start):
        nodes.serve(memory="512MiB", backend=url)
        ours, peer = start("ours", connector(nodes.dir)), start("peer", PEER)
        from_the_backend = backend_hit_timer(ours, nodes)
        compute_prompts(peer)
        peers_turns = itertools.cycle(PROMPTS)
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
    yield Row("remote hit overhead", times["ours"] / times["peer"], "x the peer", at_most=0.7)
