"""Stream sockets, which keep their order and lose messages only by stalling or breaking."""

from collections import deque

from tests.simulation.kernel import Signal, kernel

_MAX_READ_BYTES = 4096
"""This is small, so that a long message takes several reads."""


class Wire:
    """One direction of a connection."""

    def __init__(self, deliver):
        self._deliver, self._queue = deliver, deque()
        self._is_stalled = self._is_moving = False

    def send(self, item):
        self._queue.append(item)
        self._move()

    def stop(self):
        self._is_stalled = True

    def resume(self):
        self._is_stalled = False
        self._move()

    def clear(self):
        self._queue.clear()

    def _move(self):
        if self._queue and not self._is_moving:
            self._is_moving = True
            is_late = kernel.strikes("late message")
            kernel.later(kernel.a_while() if is_late else kernel.moment(), self._arrive)

    def _arrive(self):
        self._is_moving = False
        if self._queue and not self._is_stalled:
            self._deliver(self._queue.popleft())
            self._move()


class Socket:
    """The part of a socket that `Channel` uses. An empty message marks the end of the stream."""

    def __init__(self, process):
        self.process, self.number, self.is_closed = process, next(kernel.ids), False
        self.inbox, self.incoming, self.readable = deque(), Wire(self._receive), Signal()
        self.peer = None
        process.on_exit.append(self.close)

    def setblocking(self, *_):
        pass

    setsockopt = setblocking

    def fileno(self):
        return self.number

    def sendmsg(self, buffers, rights=(), flags=0):
        data = b"".join(buffers)
        if self.is_closed or self.peer.is_closed:
            raise BrokenPipeError
        kernel.note(f"{self.process.name} > {self.peer.process.name}", self.number, data)
        cut = kernel.rng.randrange(1, len(data)) if kernel.strikes("split message") else len(data)
        self.peer.incoming.send((data[:cut], rights))
        if data[cut:]:
            self.peer.incoming.send((data[cut:], ()))
        return len(data)

    def recvmsg_into(self, buffers, *_):
        if not self.inbox:
            raise BlockingIOError
        data, rights = self.inbox.popleft() if self.inbox[0][0] else self.inbox[0]
        if rest := data[_MAX_READ_BYTES:]:
            data = data[:_MAX_READ_BYTES]
            self.inbox.appendleft((rest, ()))
        buffers[0][: len(data)] = data
        return len(data), rights, 0, None

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            self.peer.incoming.send((b"", ()))

    def cut(self):
        """Break the connection. Both ends see it close, and the data in flight is lost."""
        for end in (self, self.peer):
            end.incoming.clear()
            end.inbox.clear()
            end._receive((b"", ()))
            end.is_closed = True

    def _receive(self, item):
        self.inbox.append(item)
        self.readable.notify_all()


def socketpair(one, other):
    ours, theirs = Socket(one), Socket(other)
    ours.peer, theirs.peer = theirs, ours
    return ours, theirs


class Loop:
    """A simulated `EventLoop`. Every source of events other than a socket calls `post`."""

    def __init__(self):
        self.handlers, self._sockets, self._posted, self._signal = {}, {}, deque(), Signal()

    def on_readable(self, descriptor, handler):
        self.handlers[descriptor] = handler

    def watch(self, channel, handler, reading=True):
        channel.sock.readable = self._signal
        self._sockets[channel.sock] = handler

    def forget(self, descriptor):
        self.handlers.pop(descriptor, None)

    def close(self, channel):
        self._sockets.pop(channel.sock, None)
        channel.close()

    def post(self, handler):
        self._posted.append(handler)
        self._signal.notify_all()

    def ring(self, descriptor):
        self.post(lambda: descriptor in self.handlers and self.handlers[descriptor]())

    def turn(self, timeout_s):
        has_work = self._posted or any(sock.inbox for sock in self._sockets)
        self._signal.wait(0 if has_work else timeout_s)
        for _ in range(len(self._posted)):
            self._posted.popleft()()
        for sock in [sock for sock in self._sockets if sock.inbox]:
            if sock in self._sockets:
                self._sockets[sock]()
