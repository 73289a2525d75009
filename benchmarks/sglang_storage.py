"""Measures the gets and sets of SGLang's storage backends, as its cache controller calls them.

The copies are between scattered pages of SGLang's real host pool and a backend on this host.
"""

import itertools
import os
import tempfile
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.measure import Row, medians, memcpy, seconds
from tests.support.hosts import need_only_loopback
from tests.support.nodes import Nodes, eventually
from tests.support.sglang.server import import_on_cpu

PAGE_TOKENS = 64
SHAPE = {"layer_num": 32, "head_num": 8, "head_dim": 128}  # Llama-3.1-8B's cache
PAGE_BYTES = 8 << 20
ROOM = 6
"""Each backend has room for this many sets. One client may lease only a quarter of a node."""
_seeds = itertools.count()


class Backend:
    """A backend under test. Each set stores new pages, and each get loads those of the last set."""

    def __init__(self, name, extra, pool, num_pages, make_room):
        from sglang.srt.managers.cache_controller import HiCacheController as Controller

        from tests.support.sglang import host_pools

        self.helpers, self.pool, self.num_pages = host_pools, pool, num_pages
        self.storage = host_pools.attach(name, host_pools.config(extra), pool)
        self.make_room = make_room
        controller = SimpleNamespace(
            storage_backend=self.storage, storage_host_pool=pool, page_size=PAGE_TOKENS
        )
        set_pages, get_pages = Controller._page_set_zero_copy, Controller._page_get_zero_copy
        if name == "file":
            set_pages, get_pages = Controller._generic_page_set, Controller._generic_page_get
        request = SimpleNamespace(request_id="", is_terminated=lambda: False)
        self._set, self._get = (
            partial(set_pages, controller),
            partial(get_pages, controller, request),
        )

    def set(self):
        self.make_room(self.storage)
        self.keys = self.helpers.keys(self.num_pages, next(_seeds))
        elapsed = self._time(self._set, True)
        eventually(lambda: self.storage.batch_exists(self.keys) == self.num_pages)
        return elapsed

    def get(self):
        return self._time(self._get, self.num_pages)

    def _time(self, call, expected):
        pages = np.random.permutation(2 * self.num_pages)[: self.num_pages].tolist()
        slots, results = self.helpers.slots(pages, PAGE_TOKENS), []
        elapsed = seconds(lambda: results.append(call(self.keys, slots)))
        assert results == [expected], results
        return elapsed


def _ours(stack, folder, size_bytes):
    from tests.support.sglang.host_pools import LOADER

    nodes = stack.enter_context(Nodes(folder / "pool"))
    nodes.serve(memory=f"{ROOM * size_bytes >> 20}MiB")
    settings = {"dir": str(nodes.dir), "autostart": False, "weights_id": "any", "copy_threads": 1}

    def make_room(storage):
        """Do nothing: a full node evicts during a set, and its memory is already touched."""

    return "dynamic", LOADER | settings, make_room


def _file(stack, folder, size_bytes):
    """Configure SGLang's file backend on /dev/shm, so that the disk's speed does not count."""
    path = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
    return "file", {"file_storage_path": path}, lambda storage: storage.clear()


def _mooncake(stack, folder, size_bytes):
    """Configure SGLang's Mooncake backend in its best case, with a segment in this process."""
    from ascend_store.backend import Servers
    from ascend_store.backend.driver import find_driver

    master = find_driver("mooncake").servers(folder, "127.0.0.1", size_bytes).members[0]
    stack.enter_context(Servers(folder, "", [master]))
    os.environ.setdefault("MC_STORE_MEMCPY", "1")
    extra = {"master_server_address": "{}:{}".format(*master.address), "protocol": "tcp"}
    extra |= {"metadata_server": "P2PHANDSHAKE", "local_hostname": "127.0.0.1"}
    extra |= {"global_segment_size": ROOM * size_bytes}
    return "mooncake", extra, lambda storage: storage.store.remove_all(True)


def run(folder, num_pages=32, rounds=21):
    need_only_loopback()
    import_on_cpu()
    from tests.support.sglang import host_pools

    torch.set_num_threads(1)
    size_bytes = num_pages * PAGE_BYTES
    for label, start, layout in (
        ("the pool, page_first", _ours, "page_first"),
        ("the pool, layer_first", _ours, "layer_first"),
        ("SGLang's file", _file, "page_first"),
        ("SGLang's mooncake", _mooncake, "page_first"),
    ):
        pool = host_pools.mha(layout, 2 * num_pages, PAGE_TOKENS, **SHAPE)
        assert pool.kv_buffer.fill_(1).nbytes == 2 * size_bytes
        with ExitStack() as stack:
            name, extra, make_room = start(stack, folder, size_bytes)
            backend = Backend(name, extra, pool, num_pages, make_room)
            if name != "file":
                stack.callback(
                    (backend.storage.store if name == "mooncake" else backend.storage).close
                )
            times = medians(rounds, memcpy=memcpy(size_bytes), set=backend.set, get=backend.get)
        for call in ("set", "get"):
            ratio, target = times["memcpy"] / times[call], 0.8 if start is _ours else None
            yield Row(f"HiCache {call}: {label}", ratio, "x memcpy", at_least=target)
