"""Shards of 1 MiB between a real node's memory and each tier below it, checksums included."""

import multiprocessing
import os
import socket
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from ascend_store.backend.driver import find_driver
from ascend_store.core import shard_format
from ascend_store.core.pages import KEY_BYTES, Pages
from benchmarks.measure import Row, medians, seconds
from benchmarks.own_clients import CLIENTS
from tests.clients import Client
from tests.nodes import Nodes, eventually

MiB = 1 << 20
COUNT, ROUNDS = 256, 15
_spawn = multiprocessing.get_context("spawn")


def new_keys():
    return [os.urandom(KEY_BYTES) for _ in range(COUNT)]


def lease_all(lend, client, keys):
    """As a worker does, without its copy."""
    pages = Pages(b"".join(keys), b"", client.shape)
    while pages.keys:
        with lend(pages, 0) as lease:
            lease.commit()
        pages = pages.cut(len(lease.addresses), pages.num_pages)


def serve(nodes, memory_bytes, **settings):
    nodes.serve(str(memory_bytes), **settings)
    client = Client(nodes, MiB)
    client.memory.start()
    eventually(lambda: nodes.status()["resident_bytes"] == memory_bytes)
    nodes.settled()
    return client


def send_on_request(listener):
    connection, data = listener.accept()[0], np.ones(COUNT * MiB, np.uint8)
    while connection.recv(1):
        connection.sendall(data)


def raw_tcp(buffer):
    """Gives a timer of one stream from another process."""
    listener = socket.create_server(("127.0.0.1", 0))
    _spawn.Process(target=send_on_request, args=(listener,), daemon=True).start()
    connection = socket.create_connection(listener.getsockname())

    def receive():
        connection.send(b"?")
        for row in buffer:
            assert connection.recv_into(row, 0, socket.MSG_WAITALL) == MiB

    return lambda: seconds(receive)


def backend(name, folder):
    buffer = np.ones((COUNT, MiB), np.uint8)
    with (
        find_driver(name).servers(folder, "127.0.0.1", 1 << 30) as servers,
        Nodes(folder / "a") as first,
        Nodes(folder / "b") as second,
        serve(first, 512 * MiB, backend=servers.url) as writer,
        serve(second, 512 * MiB, backend=servers.url) as reader,
    ):
        own, keys, names = CLIENTS[name](buffer, MiB), [], [f"own-{i}" for i in range(COUNT)]
        own.connect(servers.url.partition("://")[2])

        def put():
            keys[:], written = new_keys(), first.count("pages_written.backend")
            started = time.perf_counter()
            lease_all(writer.memory.write, writer, keys)
            while first.count("pages_written.backend") < written + COUNT:
                time.sleep(0.004)
            return time.perf_counter() - started

        def get():
            elapsed = seconds(lease_all, reader.memory.read, reader, keys)
            own.remove([shard_format.name(key, 0) for key in keys])
            return elapsed

        def own_get():
            elapsed = seconds(own.get, names)
            own.remove(names)
            return elapsed

        timers = {"put": put, "get": get, "own put": lambda: seconds(own.put, names)}
        times = medians(ROUNDS, **timers, **{"own get": own_get}, tcp=raw_tcp(buffer))
    rows = []
    for call in ("get", "put"):
        rows.append(Row(f"{name}: {call}", COUNT * MiB / times[call] / 1e9, "GB/s"))
        ratio = times[f"own {call}"] / times[call]
        rows.append(Row(f"{name}: {call}", ratio, "x own client", at_least=0.85))
    target = 0.5 if name == "redis" else None
    return [*rows, Row(f"{name}: get", times["tcp"] / times["get"], "x raw TCP", at_least=target)]


def disk(folder):
    buffer, plain = np.ones((COUNT, MiB), np.uint8), folder / "plain"
    plain.write_bytes(np.random.bytes(COUNT * MiB))

    def chill():
        os.sync()
        for path in (plain, *folder.glob("disk/v1/*/*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read_plainly():
        with plain.open("rb", buffering=0) as file:
            for row in buffer:
                assert file.readinto(row) == MiB

    with (
        Nodes(folder / "pool") as nodes,
        serve(nodes, 256 * MiB, disk=folder / "disk", disk_size="1GiB") as client,
    ):
        chains = [new_keys() for _ in range(3)]  # so that the next is never in memory
        for keys in chains:
            assert client.save(keys) is None
            nodes.settled()

        def read():
            chains.append(keys := chains.pop(0))
            fetched = nodes.count("pages_fetched.disk")
            elapsed = seconds(lease_all, client.memory.read, client, keys)
            assert nodes.count("pages_fetched.disk") == fetched + COUNT
            return elapsed

        times = medians(
            ROUNDS, ours=lambda: chill() or read(), plain=lambda: chill() or seconds(read_plainly)
        )
    yield Row("disk: read", COUNT * MiB / times["ours"] / 1e9, "GB/s")
    yield Row("disk: read", times["plain"] / times["ours"], "x sequential", at_least=0.85)


def run(folder):
    for name in CLIENTS:
        (folder / name).mkdir()
        with ProcessPoolExecutor(1, _spawn) as process:  # two of the libraries in one can crash
            yield from process.submit(backend, name, folder / name).result()
    yield from disk(folder)
