"""The test client of `clients.py`, under direct transfer."""

import mmap
import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

from ascend_store.pool_client.transfer_mode import open_transfer_client
from tests.support.clients import Client
from tests.support.nodes import Nodes


class Device:
    """A `HostAllocator` that records its buffers and the threads that call it."""

    index = None

    def __init__(self):
        self.threads, self.pinned = set(), {}

    def allocate_host(self, num_bytes):
        return memoryview(mmap.mmap(-1, num_bytes))

    def enter(self):
        self.threads.add(threading.get_ident())

    def register_host(self, address, size_bytes):
        self.pinned[address] = size_bytes
        return True

    def unregister_host(self, address):
        del self.pinned[address]


class Direct(Client):
    def __init__(self, nodes, size_bytes=64 << 10, num_shards=1, device=None, **settings):
        given = {"transfer": "direct", "backend": nodes.env.get("ASCEND_STORE_BACKEND")}
        given |= {"autostart": False, "transfer_timeout": 20, "staging_memory": "64MiB"} | settings
        super().__init__(nodes, size_bytes, num_shards, **given)
        self.device = device or Device()
        self.memory = open_transfer_client(nodes.settings(**given), self.device, 1)


class Apart:
    """A `Direct` in its own process, since some backends' libraries cannot share a process."""

    def __init__(self, nodes, prefix=(), **settings):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*prefix, sys.executable, "-m", __name__]
            self.process = subprocess.Popen(command, stdin=theirs.fileno())
        self._pipe = Connection(ours.detach())
        self._call(nodes.dir, {"backend": nodes.env.get("ASCEND_STORE_BACKEND")} | settings)

    def __getattr__(self, method):
        return lambda *arguments: self._call(method, arguments)

    def _call(self, *message):
        self._pipe.send(message)
        return self._pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pipe.close()
        try:
            assert self.process.wait(60) == 0
        finally:
            self.process.kill()


def _serve(pipe):
    folder, settings = pipe.recv()
    with Direct(Nodes(folder), **settings) as client:
        pipe.send(None)
        while True:
            try:
                method, arguments = pipe.recv()
            except EOFError:
                return
            pipe.send(getattr(client, method)(*arguments))


if __name__ == "__main__":
    _serve(Connection(os.dup(0)))
