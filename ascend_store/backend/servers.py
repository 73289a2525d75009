"""Runs a backend's real servers as child processes, for trials and tests."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ascend_store.backend.addresses import is_ipv6
from ascend_store.compat import Self
from ascend_store.core.errors import StoreError
from ascend_store.utils.parent_death import killed_with_parent

_START_TIMEOUT_S = 90.0


def free_ports(host: str, count: int) -> list[int]:
    """Return `count` different TCP ports that are free on `host` at this moment."""
    family = socket.AF_INET6 if is_ipv6(host) else socket.AF_INET
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server((host, 0), family=family))
            for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def free_port(host: str) -> int:
    """Return a TCP port that is free on `host` at this moment."""
    return free_ports(host, 1)[0]


@dataclass
class Server:
    """One server process. Its output goes to a log file that is named after it."""

    name: str
    command: Sequence[str | Path]
    address: tuple[str, int]
    """The server is up once this address accepts a connection and `is_ready` returns True."""
    is_ready: Callable[[], bool] = lambda: True
    env: Mapping[str, str] = field(default_factory=dict)
    process: "subprocess.Popen[bytes] | None" = None
    is_cancelled: bool = False

    def start(self, folder: Path) -> None:
        """Start the server and wait until it is up, or raise `StoreError`.

        The server is killed when the calling thread ends, however that happens.
        """
        with (folder / f"{self.name}.log").open("ab") as output:
            self.process = subprocess.Popen(
                killed_with_parent(self.command),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env={**os.environ, **self.env},
                start_new_session=True,  # Ctrl-C must reach only the caller.
            )
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.process.poll() is None and not self.is_cancelled and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(self.address, timeout=1):
                if self.is_ready():
                    return
            time.sleep(0.05)
        raise StoreError(f"{self.name} did not start: {self.log_tail(folder)}")

    def log_tail(self, folder: Path) -> str:
        """Return the last lines of the server's log."""
        log = (folder / f"{self.name}.log").read_text(errors="replace")
        return " ".join(log.strip().splitlines()[-3:]) or "its log is empty"


@dataclass
class Servers:
    """All the servers of one store. As a context manager, it starts and kills them."""

    folder: Path
    """The folder for the servers' logs and files. The caller creates and removes it."""
    url: str
    members: Sequence[Server]
    """The servers start in this order, and are killed in reverse order."""
    warning: str = ""
    """A warning for the user, for example that a server listens on every address."""

    def start(self) -> None:
        """Start the servers in order. After `kill`, this restarts them on the same ports."""
        try:
            for member in self.members:
                member.start(self.folder)
        except BaseException:
            self.kill()
            raise

    def cancel(self) -> None:
        """Make `start` fail and `watch` return. A signal handler may call this."""
        for member in self.members:
            member.is_cancelled = True

    def watch(self) -> None:
        """Block until `cancel` is called. Raise `StoreError` if a server ends first."""
        while not any(member.is_cancelled for member in self.members):
            for member in self.members:
                if member.process is not None and (code := member.process.poll()) is not None:
                    how = f"by signal {-code}" if code < 0 else f"with status {code}"
                    raise StoreError(f"{member.name} ended {how}: {member.log_tail(self.folder)}")
            time.sleep(0.2)

    def signal(self, number: int) -> None:
        """Send a signal to every server."""
        for member in self.members:
            if member.process is not None:
                member.process.send_signal(number)

    def kill(self) -> None:
        """Kill every server, and wait for each to exit."""
        for member in reversed(self.members):
            if member.process is not None:
                member.process.kill()
                member.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
