"""Measures each admin call and command, on a nearly empty node and on one with a million pages.

A call is compared with an empty gRPC call, and a command with `ascend-store rules`, which starts
Python, connects and makes such a call. The prompts have 256 and 131,072 tokens.
"""

import os
from functools import partial

from ascend_store.client import Prompt, pb
from benchmarks.admin import fill
from benchmarks.measure import Row, medians, seconds
from tests.support import admin
from tests.support.cli import Cli
from tests.support.nodes import Nodes

CASES = {"small": (1000, 16), "large": (1_000_000, 8192)}
"""The number of pages in the node, and of block hashes in the prompt."""
COMMANDS = ("status", "doctor", "namespaces", "requests", "explain", "pages --limit 100")


def calls(client, prompt):
    timers = {
        "empty": lambda: client.call(pb.ListRulesRequest()),
        "GetStatus": client.status,
        "ListNamespaces": lambda: list(client.list_namespaces()),
        "Locate": lambda: client.locate(prompt),
        "Explain": lambda: client.explain(prompt),
        "Prefetch": lambda: client.prefetch(prompt),
        "Pin and Unpin": lambda: (client.pin(prompt, ttl_s=60), client.unpin(prompt)),
    }
    return medians(21, **{name: partial(seconds, call) for name, call in timers.items()})


def commands(cli):
    lines = ("rules", *COMMANDS)
    return medians(3, **{line: partial(seconds, cli.run, *line.split()) for line in lines})


def run(folder):
    for case, (num_pages, num_hashes) in CASES.items():
        hashes = [os.urandom(32) for _ in range(num_hashes)]
        with Nodes(folder / case) as nodes:
            nodes.serve(memory="4GiB")
            fill(nodes, hashes, num_pages)
            with admin.client(nodes) as client:
                times = calls(client, Prompt(model="model", block_hashes=hashes))
            yield Row(f"{case}: an empty gRPC call", (empty_s := times.pop("empty")) * 1e3, "ms")
            for name, elapsed_s in times.items():
                yield Row(f"{case}: {name}", elapsed_s / empty_s, "x empty call")
            times = commands(Cli(nodes.dir))
            yield Row(f"{case}: ascend-store rules", rules_s := times.pop("rules"), "s")
            for line, elapsed_s in times.items():
                yield Row(f"{case}: ascend-store {line}", elapsed_s / rules_s, "x rules")
