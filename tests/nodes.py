"""Real nodes, in processes of their own."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from ascend_store.pool import control
from ascend_store.settings import load_settings

COMMAND = [sys.executable, "-m", "ascend_store.cli"]


def eventually(check, timeout_s=20):
    """Poll until `check` gives something true, and give that."""
    deadline = time.monotonic() + timeout_s
    while True:
        with suppress(control.NoNodeError):
            if result := check():
                return result
        assert time.monotonic() < deadline, "the condition never came about"
        time.sleep(0.01)


class Nodes:
    """One folder, and the nodes that run in it one after another."""

    def __init__(self, folder):
        self.dir = folder
        self.process = None

    def settings(self, **given):
        return load_settings({"dir": self.dir, **given})

    def serve(self, memory="64MiB"):
        self.process = subprocess.Popen([*COMMAND, "serve", "--dir", self.dir, "--memory", memory])
        eventually(lambda: self.status()["pid"] == self.process.pid)

    def status(self):
        return control.status(self.dir)

    def count(self, name):
        return self.status()["counts"].get(name, 0)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self, memory="64MiB"):
        self.kill()
        self.serve(memory)

    @contextmanager
    def stalled(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process is not None:
            self.kill()
        with suppress(control.NoNodeError):
            control.stop(self.dir)  # one that the test's engines started
