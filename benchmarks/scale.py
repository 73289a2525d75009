"""Measures one node under many clients, and how its time and memory grow at ten times the load."""

import multiprocessing
import os
import random
import time
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from ascend_store.core.pages import KEY_BYTES
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire
from benchmarks.measure import Row, medians, seconds
from benchmarks.node import fill, resident_bytes
from tests.support.fakes import memory_tier
from tests.support.nodes import Nodes

NUM_CLIENTS, NUM_PAGES = 16, 1_000_000
PROMPT_PAGES, NEW_PAGES = 256, 8
TURNS_PER_S, NUM_TURNS = 10, 300
"""The rate and the number of turns of each client."""


def new_keys(count):
    return [os.urandom(KEY_BYTES) for _ in range(count)]


def save(connection, keys, parent=b""):
    for at in range(0, len(keys), 256):
        request = memory_tier.write(keys[at : at + 256], keys[at - 1] if at else parent)
        connection.call(request)
        connection.channel.send(wire.EndLease(id=request.id, commit=True))


def converse(folder, barrier, results):
    """At random times, look up a prompt that is stored except for its end, and save that end."""
    times, keys = [], new_keys(PROMPT_PAGES - NEW_PAGES)
    with closing(Connection(folder, timeout_s=60)) as connection:
        save(connection, keys)
        barrier.wait()
        for _ in range(NUM_TURNS):
            time.sleep(random.expovariate(TURNS_PER_S))
            end = new_keys(NEW_PAGES)
            lookup_s = seconds(connection.call, memory_tier.lookup(keys + end))
            times.append((lookup_s, seconds(save, connection, end, keys[-1])))
    barrier.wait()  # a process that ends takes a core from the others
    results.put(times)


def under_many_clients(nodes):
    fork = multiprocessing.get_context("fork")
    arguments = nodes.dir, fork.Barrier(NUM_CLIENTS), (results := fork.Queue())
    clients = [fork.Process(target=converse, args=arguments) for _ in range(NUM_CLIENTS)]
    for client in clients:
        client.start()
    times = [results.get(timeout=600) for _ in clients]
    for client in clients:
        client.join()
    (middle, _), (tail, saves_tail) = np.percentile(times, [50, 99], axis=(0, 1))
    yield Row(f"{NUM_CLIENTS} clients: median lookup", middle * 1e3, "ms")
    yield Row(f"{NUM_CLIENTS} clients: 99th percentile", tail / middle, "x the median", at_most=5)
    yield Row(f"{NUM_CLIENTS} clients: a save's lease, 99th percentile", saves_tail * 1e3, "ms")


def all_look_up(connections, keys):
    asked = [
        (connection, connection.send_request(memory_tier.lookup(keys)))
        for connection in connections
    ]
    for connection, request_id in asked:
        while (found := connection.reply_to(request_id)) is None:
            connection.wait(1)
            connection.pump()
        connection.forget(request_id)
        assert found.prefix == b"\1" * len(keys)
    connections[0].call(memory_tier.lookup([]))  # the node's work after its last answer counts too


def growth(folder):
    """Measure growth. Each case has its own node, and differs from the first in one dimension."""
    cases = {
        "base": (NUM_PAGES // 10, NUM_CLIENTS, 1024),
        "pages": (NUM_PAGES, NUM_CLIENTS, 1024),
        "clients": (NUM_PAGES // 10, 10 * NUM_CLIENTS, 1024),
        "prompt length": (NUM_PAGES // 10, NUM_CLIENTS, 10 * 1024),
    }
    timers, nodes = {}, {}
    with ExitStack() as stack:
        for name, (num_pages, num_clients, prompt_pages) in cases.items():
            node = nodes[name] = stack.enter_context(Nodes(folder / name))
            node.serve(memory=str((num_pages + prompt_pages) * memory_tier.PAGE))
            fill(node, num_pages)
            connections = [
                stack.enter_context(closing(Connection(node.dir, timeout_s=60)))
                for _ in range(num_clients)
            ]
            save(connections[0], keys := new_keys(prompt_pages))
            timers[name] = partial(seconds, all_look_up, connections, keys)
        times = medians(41, **timers)
        memory = {name: resident_bytes(node) for name, node in nodes.items()}
    for name in list(cases)[1:]:
        label = f"ten times the {name}"
        yield Row(f"{label}: a lookup by each", times[name] / times["base"], "x", at_most=10)
        yield Row(f"{label}: the node's memory", memory[name] / memory["base"], "x", at_most=10)


def run(folder):
    with Nodes(folder / "full") as nodes:
        nodes.serve(memory=str(NUM_PAGES * memory_tier.PAGE))
        fill(nodes, NUM_PAGES)
        yield from under_many_clients(nodes)
    yield from growth(folder)
