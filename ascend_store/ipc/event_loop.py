"""Waits for sockets, and runs their handlers in the node's one thread."""

import os
import selectors
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ascend_store.ipc.channel import Channel

Handler = Callable[[], None]


class EventFd:
    """A descriptor that any thread or signal handler can make readable, to wake an event loop."""

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def set(self) -> None:
        os.eventfd_write(self.descriptor, 1)

    def clear(self) -> None:
        os.eventfd_read(self.descriptor)


class EventLoop:
    """A single-threaded selector loop. Its owner calls `turn` repeatedly."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def on_readable(self, descriptor: int, handler: Handler) -> None:
        """Start watching a descriptor, so that each call of `turn` runs `handler` if the descriptor
        is readable.
        """
        self._selector.register(descriptor, selectors.EVENT_READ, handler)

    def watch(self, channel: Channel[Any], handler: Handler, reading: bool = True) -> None:
        """Start or update the watch on a channel. `handler` runs when the channel has queued bytes
        and its socket can accept some, and, if `reading` is true, when there is data to read.

        Call this again whenever the channel's `backlog` may have changed, because the loop waits
        for the socket to become writable only if there was a backlog at the last call.
        """
        events = selectors.EVENT_WRITE if channel.backlog else 0
        events |= selectors.EVENT_READ if reading else 0
        try:
            self._selector.modify(channel.sock, events, handler)
        except KeyError:
            self._selector.register(channel.sock, events, handler)

    def forget(self, descriptor: int) -> None:
        """Stop watching a descriptor."""
        with suppress(KeyError, ValueError):  # It was not registered.
            self._selector.unregister(descriptor)

    def close(self, channel: Channel[Any]) -> None:
        """Stop watching a channel, and close it."""
        self.forget(channel.sock.fileno())
        channel.close()

    def turn(self, timeout_s: float) -> None:
        """Wait up to `timeout_s`, and run the handler of each descriptor that is ready."""
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            if key.fd in self._selector.get_map():  # An earlier handler may have closed it.
                key.data()
        # Linux tends to wake a client on the core that answered it, where it would wait until the
        # node is idle. Yielding after each answer would starve the node on a busy host.
        if ready:
            os.sched_yield()
