"""Reads a node's status, and stops a node."""

import os
import signal
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ascend_store.core.errors import StoreError
from ascend_store.core.reasons import PoolError
from ascend_store.ipc import peer_trust
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire

TIMEOUT_S = 5.0
_ADMIN_START_S = 20.0


class NoNodeError(StoreError):
    """No node is running in the folder."""


def status(directory: Path, timeout_s: float = TIMEOUT_S) -> dict[str, Any]:
    """Return the status of the node in `directory`. Raise `NoNodeError` if none runs."""
    with closing(_connect(directory, timeout_s)) as connection:
        uid = peer_trust.peer_of(connection.channel.sock).uid
        try:
            reply = connection.call(wire.StatusRequest())
        except PoolError:
            if connection.ended and not connection.refusal:
                raise NoNodeError(f"the node in {directory} has just exited") from None
            error = connection.refusal or "it does not answer"
            raise StoreError(f"cannot query the node in {directory}: {error}") from None
    assert isinstance(reply, wire.StatusReply)
    return reply.status | {"uid": uid}


def started_status(directory: Path, timeout_s: float = _ADMIN_START_S) -> dict[str, Any]:
    """Wait until the admin process is up or has failed, and then return the node's status."""
    deadline = time.monotonic() + timeout_s
    while (state := status(directory)).get("admin_state") == "starting":
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    return state


def stop(directory: Path) -> int:
    """End the node and return its process id. This uses signals, so it works on a hung node."""
    with closing(_connect(directory)) as connection:
        pid = peer_trust.peer_pid(connection.channel.sock)
        grace_s = 0.0
        with suppress(PoolError):
            if isinstance(state := connection.call(wire.StatusRequest()), wire.StatusReply):
                grace_s = state.status["grace_s"]
    if not pid:
        raise StoreError(f"the node in {directory} runs in another container; stop it there")
    for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        try:
            with suppress(ProcessLookupError):
                for number in signals:
                    os.kill(pid, number)
        except PermissionError:
            raise StoreError(f"the node in {directory} belongs to another user") from None
        if _wait_for_exit(pid, grace_s + TIMEOUT_S):
            return pid
    raise StoreError(f"the node in {directory}, process {pid}, did not exit")


def _wait_for_exit(pid: int, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except OSError:
            return True
        if state == "Z":
            return True
        time.sleep(0.01)
    return False


def _connect(directory: Path, timeout_s: float = TIMEOUT_S) -> Connection:
    try:
        return Connection(directory, timeout_s)
    except (FileNotFoundError, ConnectionRefusedError):
        raise NoNodeError(f"no node is running in {directory}") from None
    except OSError as error:
        raise StoreError(f"cannot reach the node in {directory}: {error.strerror}") from None
