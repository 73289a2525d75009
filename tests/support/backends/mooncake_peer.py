"""An ordinary Mooncake client, which finds out what memory the test's own processes offer it.

usage: python -m tests.support.backends.mooncake_peer PID...
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

_SIZE_BYTES = 64


def wildcard_ports(pid):
    """Return the TCP ports on which a process listens on every address."""
    lines = subprocess.run(["ss", "-Hlntp"], capture_output=True, text=True, check=True).stdout
    found = re.findall(rf"\s(?:0\.0\.0\.0|\*|\[::\]):(\d+)\s.*pid={pid},", lines)
    return [int(port) for port in found]


def reachable_ranges(pids):
    """Return, for each process, the names of the ranges that another client can read or write."""
    command = [sys.executable, "-m", __name__, *map(str, pids)]
    env = os.environ | {"MC_FORCE_TCP": "1", "MC_HANDSHAKE_CONNECT_TIMEOUT": "2"}
    ended = subprocess.run(command, capture_output=True, text=True, env=env, timeout=200)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])


def _shared_mappings(pid):
    """Yield the name and address of each shared mapping: pool memory, staging or scratch."""
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, permissions, *_, name = line.removesuffix(" (deleted)").split()
        if permissions == "rw-s":
            yield name, int(span.partition("-")[0], 16)


def _reachable(engine, buffer, pid):
    peer = f"127.0.0.1:{_handshake_port(pid)}"
    ranges = [*_shared_mappings(pid), ("first buffer", engine.get_first_buffer_address(peer))]
    return [
        name
        for name, address in ranges
        if engine.transfer_sync_read(peer, buffer, address, _SIZE_BYTES) == 0
        or engine.transfer_sync_write(peer, buffer, address, _SIZE_BYTES) == 0
    ]


def _handshake_port(pid):
    """Return Mooncake's handshake port, which is opened first and has the lowest descriptor."""
    lines = subprocess.run(["ss", "-Hlntp"], capture_output=True, text=True, check=True).stdout
    descriptors = {
        port: int(re.search(rf":{port}\s.*pid={pid},fd=(\d+)", lines)[1])
        for port in wildcard_ports(pid)
    }
    return min(descriptors, key=descriptors.get)


if __name__ == "__main__":
    from mooncake.engine import TransferEngine

    engine, memory = TransferEngine(), ctypes.create_string_buffer(_SIZE_BYTES)
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    found = [_reachable(engine, ctypes.addressof(memory), pid) for pid in sys.argv[1:]]
    print(json.dumps(found), flush=True)
    os._exit(0)
