"""A lookup client and a transfer client, for pages whose bytes are derived from their keys."""

import ctypes
from collections import Counter

import numpy as np

from ascend_store.core.lookup import LookupRequest
from ascend_store.core.pages import LayoutEntry, PageOwner, PageRun, PageShape
from ascend_store.core.reasons import PoolError
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.pool_client.transfer_client import NodeTransferClient
from tests.support.nodes import eventually

LAYOUT = b"layout of a test"


def payload(key, shard, size_bytes):
    words = np.arange(size_bytes // 8, dtype="<u8") * 0x9E3779B97F4A7C15
    return (words + np.uint64(int.from_bytes(key[:7], "little") + shard)).tobytes()


class Client:
    def __init__(self, nodes, size_bytes=64 << 10, num_shards=1, **settings):
        patient = {"autostart": False, "lookup_timeout": 10, "transfer_timeout": 20}
        settings = nodes.settings(**patient | settings)
        self.index, self.memory = NodeLookupClient(settings), NodeTransferClient(settings)
        self.size_bytes, self.num_shards = size_bytes, num_shards
        self.shape = PageShape((HEADER_BYTES + size_bytes,) * num_shards, LAYOUT)
        self.owner = PageOwner()
        self.layout_entry = LayoutEntry(LAYOUT, (num_shards, num_shards))

    def find(self, keys):
        ticket = self.index.start_lookup(
            LookupRequest(
                prefix=b"".join(keys),
                keys_per_page=1,
                checkpoints=b"",
                layout_entry=self.layout_entry,
                owner=self.owner,
            )
        )
        try:
            return eventually(lambda: self.index.poll_lookup(ticket, 0.05))
        finally:
            self.index.end_ticket(ticket)

    def tiers(self, keys):
        """Look the keys up, and return a string with each page's tier as a digit."""
        return "".join(map(str, self.find(keys).prefix))

    def save(self, keys):
        """Save the pages. Return the reason for a failure, or None."""
        return self._copy(keys, self.memory.write, ctypes.memmove)

    def load(self, keys):
        """Load the pages and check their bytes. Return the reason for a failure, or None."""

        def compare(address, expected, size_bytes):
            is_right = ctypes.string_at(address, size_bytes) == expected
            assert is_right

        return self._copy(keys, self.memory.read, compare)

    def load_each(self, keys):
        return Counter(self.load([key]) for key in keys)

    def _copy(self, keys, lend, copy):
        pages = PageRun(b"".join(keys), b"", self.shape, owner=self.owner)
        step = 8 if self.num_shards > 1 else len(keys)  # ranks keep roughly in step
        try:
            for start in range(0, len(keys), step):
                stop = min(len(keys), start + step)
                for shard in range(self.num_shards):
                    done = start
                    while done < stop:
                        with lend(pages.sliced(done, stop), [shard]) as lease:
                            for address in lease.addresses[:, 0].tolist():
                                if address:
                                    data = payload(keys[done], shard, self.size_bytes)
                                    copy(address, data, len(data))
                                done += 1
                            lease.commit()
        except PoolError as error:
            return error.reason
        return None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.index.close()
        self.memory.close()
