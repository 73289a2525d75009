"""Real nodes, in processes of their own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from ascend_store.ipc import socket_dir
from ascend_store.pool_client import node_control
from ascend_store.settings import load_settings

COMMAND = [sys.executable, "-m", "ascend_store.cli"]


def eventually(check, timeout_s=20):
    """Poll until `check` returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while True:
        with suppress(node_control.NoNodeError):
            if result := check():
                return result
        assert time.monotonic() < deadline, "the condition never came about"
        time.sleep(0.01)


def _as_text(value):
    """Return a setting's value as it is written in an environment variable."""
    return json.dumps(list(map(str, value))) if isinstance(value, list) else str(value)


class Nodes:
    """A socket folder, and the nodes that run in it one after another."""

    def __init__(self, directory, prefix=()):
        self.dir, self.prefix, self.env = directory, prefix, {}
        self.process = None

    def settings(self, **given):
        return load_settings({"dir": self.dir, **given})

    def serve(self, memory="64MiB", env=None, **settings):
        """Start a served node, and wait until it replies. The settings apply to later nodes too."""
        self.env |= env or {}
        self.env |= {f"ASCEND_STORE_{name.upper()}": _as_text(v) for name, v in settings.items()}
        command = [*self.prefix, *COMMAND, "serve", "--dir", self.dir, "--memory", memory]
        self.process = subprocess.Popen(command, env=os.environ | self.env)
        eventually(lambda: self.status()["pid"] == self.process.pid, timeout_s=120)

    def settled(self):
        """Wait until the lower tiers are up, no lease is left and every write-back has ended."""

        def is_settled():
            status = self.status()
            tiers = [status[name] for name in ("disk", "backend") if name in status]
            return not status["leased_bytes"] and all(
                tier["state"] == "up" and not tier["backlog_bytes"] and not tier.get("scanning")
                for tier in tiers
            )

        eventually(is_settled, timeout_s=60)

    def status(self):
        return node_control.status(self.dir)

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
        with suppress(node_control.NoNodeError):
            node_control.stop(self.dir)  # one that the test's engines started
        self.forget_rules()

    def forget_rules(self):
        """Delete the default admin folder and state folders, while no node runs."""
        admin = socket_dir.for_admin(self.settings())
        shutil.rmtree(admin, ignore_errors=True)
        if states := os.environ.get("XDG_STATE_HOME"):
            for state in Path(states).glob(f"ascend-store/{admin.name}-*"):
                shutil.rmtree(state, ignore_errors=True)
