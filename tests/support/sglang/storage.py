"""Helpers for SGLang servers that use the pool as their HiCache storage backend."""

import json

import pytest

from tests.support.nodes import eventually
from tests.support.sglang.host_pools import LOADER
from tests.support.sglang.server import HICACHE

PATIENCE_S = 120


def pooled(nodes, **settings):
    """Return the options for a server to use the pool. Its default timeouts suit a busy host."""
    extra = {"dir": str(nodes.dir), "autostart": False, "prefetch_threshold": 16}
    extra |= {"lookup_timeout": "60s", "transfer_timeout": "60s"} | settings
    backend = ["--hicache-storage-backend", "dynamic", "--hicache-storage-backend-extra-config"]
    return [*HICACHE.split(), "--skip-server-warmup", *backend, json.dumps(LOADER | extra)]


def up(*servers):
    return [server.wait_until_up() for server in servers]


def from_storage(reply):
    return (reply["meta_info"].get("cached_tokens_details") or {}).get("storage") or 0


def is_same(reply, other):
    """Return whether two replies agree. A wrong page moves log-probabilities far more than 2e-3."""
    ours, theirs = (
        [p for p, *_ in r["meta_info"]["output_token_logprobs"]] for r in (reply, other)
    )
    return reply["output_ids"] == other["output_ids"] and ours == pytest.approx(theirs, abs=2e-3)


def fill(server, prompt, **fields):
    """Compute a prompt, and empty SGLang's own caches, which waits until its saves have ended."""
    reply = server.generate(prompt, **fields)
    assert from_storage(reply) == 0
    server.forget()
    return reply


def hit(server, prompt, expected, num_tokens, **fields):
    reply = server.generate(prompt, **fields)
    server.forget()
    assert from_storage(reply) == num_tokens
    assert is_same(reply, expected)


def cached(reply):
    return reply["meta_info"]["cached_tokens"]


def settled(nodes):
    eventually(lambda: not nodes.status()["leased_bytes"], PATIENCE_S)
    return nodes.status()
