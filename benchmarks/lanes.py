"""Measures how a backend's throughput grows with `backend_lanes`, which by default is the cores.

The kernel limits each TCP connection on loopback to 25 MB/s, so that the link and not the CPU is
the bottleneck, even on two cores. One real node writes 256 MiB in pages of 1 MiB to a real store,
and a second node reads them. A run with 16 lanes is compared with one with 4, so 4 times is ideal.
"""

import multiprocessing
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ascend_store.backend.driver import find_driver, open_driver
from benchmarks.measure import Row, medians
from benchmarks.tiers import COUNT, MiB, node_timers
from tests.support.hosts import need_only_loopback
from tests.support.hosts import run as run_command
from tests.support.nodes import Nodes

CONNECTION_BYTES_PER_S = 25_000_000
FEW, MANY = 4, 16
CLIENT_PORTS = range(61000, 61512)
"""These lie above the usual ephemeral ports, on which the servers listen."""


@contextmanager
def throttled_connections():
    """Limit each new connection on loopback, through a traffic class for each client port."""
    need_only_loopback()
    commands = ["qdisc add dev lo root handle 1: htb"]
    for number, port in enumerate(CLIENT_PORTS, 1):
        limit = f"rate {8 * CONNECTION_BYTES_PER_S}bit burst 128kb cburst 128kb quantum 65536"
        commands.append(f"class add dev lo parent 1: classid 1:{number:x} htb {limit}")
        for side in ("sport", "dport"):
            match = f"u32 match ip {side} {port} 0xffff flowid 1:{number:x}"
            commands.append(f"filter add dev lo parent 1: protocol ip prio 1 {match}")
    port_range = Path("/proc/sys/net/ipv4/ip_local_port_range")
    with ExitStack() as stack:
        stack.callback(port_range.write_text, port_range.read_text())
        port_range.write_text(f"{CLIENT_PORTS[0]} {CLIENT_PORTS[-1]}")
        subprocess.run(["tc", "-batch", "-"], input="\n".join(commands), text=True, check=True)
        stack.callback(run_command, "tc qdisc del dev lo root")
        yield


def transfer_seconds(folder, url, remover, num_lanes):
    """Return how long the put and the get take through nodes with this many lanes.

    `remover` deletes the warm-up's pages, so that the store reuses memory that it has touched.
    """
    with ExitStack() as stack:
        pair = [stack.enter_context(Nodes(folder / f"{num_lanes}{name}")) for name in "ab"]
        for nodes in pair:
            nodes.env |= {"ASCEND_STORE_BACKEND": url, "ASCEND_STORE_BACKEND_LANES": str(num_lanes)}
        return medians(1, **node_timers(*pair, remover, stack))


def backend(name, folder):
    with find_driver(name).servers(folder, "127.0.0.1", 1 << 30) as servers:
        remover = open_driver(servers.url).connect(10)
        with throttled_connections():
            few, many = (transfer_seconds(folder, servers.url, remover, n) for n in (FEW, MANY))
    rows = []
    for op in ("get", "put"):
        label = f"{name}: {op} on throttled connections, {MANY} lanes"
        rows.append(Row(label, COUNT * MiB / many[op] / CONNECTION_BYTES_PER_S, "x connection"))
        rows.append(Row(label, few[op] / many[op], f"x {FEW} lanes", at_least=3))
    return rows


def run(folder):
    for name in ("redis", "mooncake"):
        (folder / name).mkdir()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield from process.submit(backend, name, folder / name).result()
