"""A child process, as the node holds it. Nothing here blocks but `wait`."""

import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from ascend_store.compat import module_command
from ascend_store.ipc.channel import Channel
from ascend_store.ipc.event_loop import EventLoop
from ascend_store.protocol.wire import FatalError, Message
from ascend_store.utils import host_memory


class ChildProcess:
    def __init__(
        self,
        module: str,
        words: object,
        loop: EventLoop,
        start: Message,
        memory: int | None,
        hear: Callable[["ChildProcess", Any], None],
    ) -> None:
        """`words` is the union of the messages that it sends, `FatalError` among them."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                module_command(module),
                stdin=theirs.fileno(),
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the node
            )
        self.pid = self._process.pid
        host_memory.put_behind_for_oom_killer(self.pid)
        self._loop, self._hear, self._channel = (
            loop,
            hear,
            Channel(ours, msgspec.msgpack.Decoder(words)),
        )
        self._channel.send(start, memory)
        loop.watch(self._channel, self._serve)

    @property
    def has_exited(self) -> bool:
        """Only then is it certain that it touches the memory no more."""
        return self._process.poll() is not None

    def send(self, order: Message) -> None:
        if not self._channel.ended:
            self._channel.send(order)
            self._loop.watch(self._channel, self._serve)

    def end(self, number: int = signal.SIGKILL) -> None:
        """A client ignores SIGTERM, and winds up because its socket has closed."""
        self._process.send_signal(number)
        self._loop.close(self._channel)

    def wait(self, timeout_s: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)

    def _serve(self) -> None:
        self._channel.flush()
        self._channel.fill()
        for word in self._channel.take():
            self._hear(self, word)
        if self._channel.ended:
            self._hear(self, FatalError(error="its process has ended"))
            self._loop.close(self._channel)
        else:
            self._loop.watch(self._channel, self._serve)
