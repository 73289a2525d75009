"""Programs that load through the public `Store` from a real node whose lower tier is in trouble."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch

from ascend_store import Group, Kind, Store
from tests.support import admin

BLOCK_TOKENS, PAGE_TOKENS, NUM_PAGES = 16, 128, 4
HIT_TOKENS = NUM_PAGES * PAGE_TOKENS
BLOCK_BYTES = 32 << 10


class Outcome(NamedTuple):
    num_tokens: int
    seconds: float


def open_store(nodes, **settings):
    """Open a store that waits for its lookups however busy the host is."""
    given = {"dir": nodes.dir, "autostart": False, "lookup_timeout": 10} | settings
    return Store({"name": "slow tiers"}, [Group(Kind.FULL, BLOCK_TOKENS)], **given)


def prompt(number):
    return np.arange(HIT_TOKENS + 1) + 10_000 * number


def kv(number):
    return torch.full((HIT_TOKENS // BLOCK_TOKENS, BLOCK_BYTES // 4), number, dtype=torch.int32)


def save(store, number):
    return store.save(prompt(number), [[kv(number)]])


def load(store, number):
    """Load one prompt, and check its bytes if it hits."""
    cache, started = kv(-1), time.perf_counter()
    num_tokens = store.load(prompt(number), [[cache]])
    seconds = time.perf_counter() - started
    assert not num_tokens or torch.equal(cache, kv(number))
    return Outcome(num_tokens, seconds)


def load_together(nodes, numbers, **settings):
    """Load each of these prompts through a store of its own, all at the same moment."""
    start = threading.Barrier(len(numbers))

    def load_at_start(store, number):
        start.wait()
        return load(store, number)

    with ExitStack() as stack, ThreadPoolExecutor(len(numbers)) as threads:
        stores = [stack.enter_context(open_store(nodes, **settings)) for _ in numbers]
        return list(threads.map(load_at_start, stores, numbers))


def put_behind_a_reserve(nodes, disk):
    """Start a node that has prompt 0 only on its disk, and whose memory is filled with the reserved
    pages of another tenant.
    """
    nodes.serve("2MiB", disk=disk, disk_size="64MiB")
    nodes.settled()
    with admin.client(nodes) as client:
        client.set_quota("other", reserved_bytes=2 << 20)
    for tenant, numbers in (("default", [0]), ("other", [1, 2, 3])):
        with open_store(nodes, tenant=tenant) as store:
            for number in numbers:
                save(store, number)
                nodes.settled()


def put_behind_a_slow_link(nodes, folder, num_prompts, page_s, env=None):
    """Start a node that has fetched nothing yet, and whose backend has the first prompts. The
    backend is the `unruly` one in `folder`, which the caller must have installed.
    """
    nodes.serve(env=env, backend=f"unruly://{folder}")
    nodes.settled()
    with open_store(nodes) as store:
        assert all(save(store, number) for number in range(num_prompts))
    nodes.settled()
    nodes.restart()
    nodes.settled()
    (folder / "link").write_text(str(page_s))
