import errno
import signal

import pytest

from ascend_store.ipc.supervised_process import SupervisedProcess
from ascend_store.protocol.wire import FatalError
from ascend_store.utils.backoff import Backoff


class RecordingChild:
    pid = 7

    def __init__(self, on_message):
        self.events, self._on_message = [], on_message

    def emit(self, message):
        self._on_message(self, message)

    def send(self, message):
        self.events.append(message)

    def end(self, signal_number=signal.SIGKILL):
        self.events.append(signal_number)

    def wait(self, timeout_s):
        self.events.append(("wait", timeout_s))


class Owner:
    def __init__(self):
        self.now, self.spawn_error = 0, None
        self.children, self.messages, self.failures = [], [], []
        self.process = SupervisedProcess(
            self._spawn,
            on_message=self.messages.append,
            on_failure=self.failures.append,
            clock=lambda: self.now,
            backoff=Backoff(1, 8),
            exit_timeout_s=2,
        )

    def _spawn(self, on_message):
        if self.spawn_error:
            raise self.spawn_error
        self.children.append(RecordingChild(on_message))
        return self.children[-1]

    def seconds_until_restart(self):
        self.children[-1].emit(FatalError(error="crash"))
        failed_at = self.now
        while not self.process.start_if_due():
            self.now += 1
        return self.now - failed_at


@pytest.fixture
def owner():
    owner = Owner()
    assert owner.process.start_if_due()
    return owner


def test_one_child_runs_and_exchanges_messages(owner):
    assert not owner.process.start_if_due()
    owner.process.send("ping")
    owner.children[0].emit("pong")
    assert (owner.children[0].events, owner.messages, owner.process.pid) == (["ping"], ["pong"], 7)


def test_a_failed_child_is_killed_reported_once_and_then_ignored(owner):
    child = owner.children[0]
    for message in (FatalError(error="crash"), "late", FatalError(error="ended")):
        child.emit(message)
    owner.process.send("dropped")
    assert child.events == [signal.SIGKILL, ("wait", 2)]
    assert (owner.failures, owner.messages, owner.process.is_running) == (["crash"], [], False)


def test_restarts_back_off_until_a_child_is_healthy(owner):
    assert [owner.seconds_until_restart() for _ in range(3)] == [1, 2, 4]
    owner.process.mark_healthy()
    assert owner.seconds_until_restart() == 1


def test_a_child_that_cannot_start_is_a_failure():
    owner = Owner()
    owner.spawn_error = OSError(errno.EMFILE, "Too many open files")
    assert not owner.process.start_if_due()
    assert not owner.process.start_if_due()
    assert owner.failures == ["cannot start its process: Too many open files"]


def test_stopping_gives_the_child_time_before_it_is_killed(owner):
    owner.process.stop(3)
    assert owner.children[0].events == [signal.SIGTERM, ("wait", 3), signal.SIGKILL]
    assert not owner.failures
