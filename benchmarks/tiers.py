"""Measures copies of 1 MiB shards between a real node and each lower tier, with checksums."""

import mmap
import multiprocessing
import os
import socket
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from ascend_store.backend.driver import Lanes, find_driver, open_driver
from ascend_store.core import shard_format
from ascend_store.core.backend import Result
from ascend_store.core.pages import KEY_BYTES, PageRun, PageShape
from ascend_store.node.tiers import child_calls
from ascend_store.node.tiers.child_messages import TierCall, TierOp, max_calls
from ascend_store.node.tiers.tier_client import CALL_BYTES
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire
from ascend_store.utils.allocator import rounded
from benchmarks.measure import Row, medians, seconds
from benchmarks.own_clients import CLIENTS
from tests.support.clients import LAYOUT, Client
from tests.support.nodes import Nodes, eventually

MiB = 1 << 20
COUNT, ROUNDS = 256, 25
_spawn = multiprocessing.get_context("spawn")


def new_keys():
    return [os.urandom(KEY_BYTES) for _ in range(COUNT)]


def lease_all(lend, client, keys):
    """Lease and commit all the pages as a worker does, without copying them."""
    pages = PageRun(b"".join(keys), b"", client.shape)
    while pages.keys:
        with lend(pages, [0]) as lease:
            lease.commit()
        pages = pages.sliced(len(lease.addresses), pages.num_pages)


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
    """Return a timer of one TCP stream from another process."""
    listener = socket.create_server(("127.0.0.1", 0))
    _spawn.Process(target=send_on_request, args=(listener,), daemon=True).start()
    connection = socket.create_connection(listener.getsockname())

    def receive():
        connection.send(b"?")
        for row in buffer:
            assert connection.recv_into(row, 0, socket.MSG_WAITALL) == MiB

    return lambda: seconds(receive)


def client_timers(url, own, shape):
    """Return timers of our client with the calls, threads and checksums of a tier process."""
    backend, step = open_driver(url).connect(10), rounded(shape.size_bytes)
    memory, keys = np.frombuffer(mmap.mmap(-1, COUNT * step), np.uint8), []
    memory[:] = 1
    backend.register(memory.ctypes.data, memory.nbytes)
    lanes = {op: ThreadPoolExecutor(max_calls(Lanes(), op)) for op in TierOp}

    def move(op):
        def call(at):
            offsets = list(range(at * step, (at + count) * step, step))
            order = TierCall(
                op=op, keys=b"".join(keys[at : at + count]), shape=shape, offsets=offsets
            )
            assert set(child_calls.run(backend, memory.ctypes.data, order).results) == {Result.OK}

        count = CALL_BYTES[op] // MiB
        list(lanes[op].map(call, range(0, COUNT, count)))

    return put_then_get(own, keys, partial(move, TierOp.PUT), partial(move, TierOp.GET))


def node_timers(first, second, own, stack):
    """Return timers of a save's way to the backend, and of its way on to another node."""
    writer, reader = (stack.enter_context(serve(nodes, 512 * MiB)) for nodes in (first, second))
    watcher, keys = stack.enter_context(closing(Connection(first.dir, 10))), []

    def put():
        lease_all(writer.memory.write, writer, keys)
        while (status := watcher.call(wire.StatusRequest()).status)["leased_bytes"] or (
            status["backend"]["backlog_bytes"]
        ):
            time.sleep(0.004)
        lost = {f"pages_{how}.backend" for how in ("shed", "refused", "failed")}
        assert lost.isdisjoint(status["counts"])

    return put_then_get(own, keys, put, lambda: lease_all(reader.memory.read, reader, keys))


def put_then_get(own, keys, put, get, name=lambda key: shard_format.name(key, 0, LAYOUT)):
    def timed_put():
        keys[:] = new_keys()
        return seconds(put)

    def timed_get():
        elapsed = seconds(get)
        own.remove([name(key) for key in keys])
        return elapsed

    return {"put": timed_put, "get": timed_get}


def backend(name, folder):
    buffer, keys = np.ones((COUNT, MiB), np.uint8), []
    with ExitStack() as stack:
        url = stack.enter_context(find_driver(name).servers(folder, "127.0.0.1", 1 << 30)).url
        first, second = (stack.enter_context(Nodes(folder / letter)) for letter in "ab")
        first.env["ASCEND_STORE_BACKEND"] = second.env["ASCEND_STORE_BACKEND"] = url
        own = CLIENTS[name](buffer, MiB)
        own.connect(url.partition("://")[2])
        calls = (lambda call=call: call([key.hex() for key in keys]) for call in (own.put, own.get))
        paths = {
            "own": put_then_get(own, keys, *calls, name=bytes.hex),
            "client": client_timers(
                url, own, PageShape((shard_format.HEADER_BYTES + MiB,), LAYOUT)
            ),
            "node": node_timers(first, second, own, stack),
        }
        timers = {f"{path} {op}": paths[path][op] for path in paths for op in ("put", "get")}
        times = medians(ROUNDS, **timers, tcp=raw_tcp(buffer))
    rows = []
    for op in ("get", "put"):
        own_s, ours_s, node_s = (times[f"{path} {op}"] for path in paths)
        rows.append(Row(f"{name}: {op}", COUNT * MiB / ours_s / 1e9, "GB/s"))
        rows.append(Row(f"{name}: {op}", own_s / ours_s, "x own client", at_least=0.85))
        rows.append(Row(f"{name}: {op}, through a node", own_s / node_s, "x own client"))
    for path, words in (("client", ""), ("node", ", through a node")) * (name == "redis"):
        ratio = times["tcp"] / times[f"{path} get"]
        rows.append(Row(f"{name}: get{words}", ratio, "x raw TCP", at_least=0.5))
    return rows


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
