"""The node's handle on one child process, and the channel to that child."""

import os
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from ascend_store.compat import module_command
from ascend_store.ipc.channel import Channel
from ascend_store.ipc.event_loop import EventLoop
from ascend_store.protocol.wire import FatalError, Message
from ascend_store.utils import host_memory


class ChildHandle(Protocol):
    """What a parent uses of a `ChildProcess`. A group of processes can offer the same."""

    pid: int

    @property
    def has_exited(self) -> bool: ...

    def send(self, message: Message) -> None: ...

    def end(self, signal_number: int = signal.SIGKILL) -> None: ...

    def wait(self, timeout_s: float) -> None: ...


OnMessage = Callable[[ChildHandle, Any], None]


class ChildProcess:
    """The parent's handle on a child process that runs a Python module. The two exchange messages
    over a unix socket, which is the child's standard input.

    Of the methods, only `wait` blocks. When the child closes its socket, the handle passes a
    `FatalError` message to the `on_message` callback.
    """

    def __init__(
        self,
        module: str,
        message_type: object,
        loop: EventLoop,
        first_message: Message,
        descriptor: int | None,
        on_message: OnMessage,
    ) -> None:
        """Start the child.

        Args:
            module: The module that the child runs as `__main__`.
            message_type: The union of the messages that the child sends, `FatalError` among them.
            loop: The event loop that reads from the child.
            first_message: The message that tells the child what to do.
            descriptor: A file descriptor to send with the first message, or None.
            on_message: Receives this handle and each message of the child.
        """
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            self._process = subprocess.Popen(
                module_command(module),
                stdin=child_socket.fileno(),
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C must reach only the node.
            )
        self.pid = self._process.pid
        host_memory.put_behind_for_oom_killer(self.pid)
        self._loop = loop
        self._on_message = on_message
        self._channel = Channel(parent_socket, msgspec.msgpack.Decoder(message_type))
        self._channel.send(first_message, descriptor)
        loop.watch(self._channel, self._on_socket_ready)

    @property
    def has_exited(self) -> bool:
        """Whether the child has exited. A child that has been sent SIGKILL but has not yet exited
        may still write to shared memory.
        """
        return self._process.poll() is not None

    def send(self, message: Message) -> None:
        """Queue a message for the child. The message is dropped if the channel has ended."""
        if not self._channel.ended:
            self._channel.send(message)
            self._loop.watch(self._channel, self._on_socket_ready)

    def end(self, signal_number: int = signal.SIGKILL) -> None:
        """Send the child a signal, and close the channel to it, without waiting for it to exit.

        Closing the channel matters with SIGTERM, because the child process of a lower tier ignores
        that signal and shuts down only when its socket closes.
        """
        self._process.send_signal(signal_number)
        self._loop.close(self._channel)

    def wait(self, timeout_s: float) -> None:
        """Block until the child has exited or the timeout has passed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)

    def _on_socket_ready(self) -> None:
        self._channel.flush()
        self._channel.fill()
        for message in self._channel.take():
            self._on_message(self, message)
        if self._channel.ended:
            self._on_message(self, FatalError(error="its process has ended"))
            self._loop.close(self._channel)
        else:
            self._loop.watch(self._channel, self._on_socket_ready)
