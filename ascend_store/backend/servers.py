"""A backend's real servers, as child processes: for trying it out, and for tests."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from ascend_store.core.errors import StoreError

_START_TIMEOUT_S = 90.0


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass
class Server:
    name: str
    command: Sequence[str | Path]
    address: tuple[str, int]
    """It is up once this accepts a connection and `is_ready` holds."""
    is_ready: Callable[[], bool] = lambda: True
    env: Mapping[str, str] = field(default_factory=dict)
    process: "subprocess.Popen[bytes] | None" = None

    def start(self, folder: Path) -> None:
        log = folder / f"{self.name}.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env={**os.environ, **self.env},
            )
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(self.address, timeout=1):
                if self.is_ready():
                    return
            time.sleep(0.05)
        last_words = log.read_text(errors="replace").strip().splitlines()[-3:]
        raise StoreError(f"{self.name} did not start: {' '.join(last_words)}")


@dataclass
class Servers:
    folder: Path
    """For their logs and files. The caller makes it and removes it."""
    url: str
    members: Sequence[Server]
    """They start in this order."""

    def start(self) -> None:
        """Also after `kill`, on the same ports."""
        try:
            for member in self.members:
                member.start(self.folder)
        except BaseException:
            self.kill()
            raise

    def signal(self, number: int) -> None:
        for member in self.members:
            if member.process is not None:
                member.process.send_signal(number)

    def kill(self) -> None:
        for member in reversed(self.members):
            if member.process is not None:
                member.process.kill()
                member.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
