"""Baselines: each backend's own client in its fastest form, on one contiguous buffer."""

import ctypes
import os

BATCH = 32


class OwnClient:
    def __init__(self, buffer, size_bytes):
        self.buffer, self.size = buffer, size_bytes

    def batches(self, keys):
        for at in range(0, len(keys), BATCH):
            yield keys[at : at + BATCH], self.buffer[at : at + BATCH]


class Mooncake(OwnClient):
    def connect(self, address):
        from ascend_store_mooncake.library import TUNING

        os.environ.update(TUNING)
        from mooncake.store import MooncakeDistributedStore

        self.store = MooncakeDistributedStore()
        assert self.store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 0, "tcp", "", address) == 0
        assert self.store.register_buffer(self.buffer.ctypes.data, self.buffer.nbytes) == 0

    def _call(self, call, keys, expected):
        for names, rows in self.batches(keys):
            codes = call(names, [row.ctypes.data for row in rows], [self.size] * len(names))
            assert set(codes) == {expected}

    def put(self, keys):
        self._call(self.store.batch_put_from, keys, 0)

    def get(self, keys):
        self._call(self.store.batch_get_into, keys, self.size)

    def remove(self, keys):
        self.store.batch_remove(keys, force=True)


class Yuanrong(OwnClient):
    def connect(self, address):
        from yr.datasystem import KVClient, WriteMode

        host, port = address.split(":")
        self.client, self.mode = KVClient(host, int(port)), WriteMode.NONE_L2_CACHE_EVICT
        self.client.init()

    def put(self, keys):
        for names, rows in self.batches(keys):
            buffers = self.client.mcreate(names, [self.size] * len(names), self.mode)
            for buffer, row in zip(buffers, rows, strict=True):
                memoryview(buffer.MutableData()).cast("B")[:] = row
            self.client.mset_buffer(buffers)

    def get(self, keys):
        for names, rows in self.batches(keys):
            for buffer, row in zip(self.client.get_buffers(names), rows, strict=True):
                row.data[:] = memoryview(buffer).cast("B")

    def remove(self, keys):
        self.client.delete(keys)


class Redis(OwnClient):
    def connect(self, address):
        import redis

        self.client = redis.Redis.from_url(f"redis://{address}")

    def put(self, keys):
        for names, rows in self.batches(keys):
            with self.client.pipeline(transaction=False) as pipeline:
                for name, row in zip(names, rows, strict=True):
                    pipeline.set(name, row.data)
                assert all(pipeline.execute())

    def get(self, keys):
        for name, row in zip(keys, self.buffer, strict=True):
            ctypes.memmove(row.ctypes.data, self.client.get(name), self.size)

    def remove(self, keys):
        self.client.delete(*keys)


CLIENTS = {"mooncake": Mooncake, "yuanrong": Yuanrong, "redis": Redis}
