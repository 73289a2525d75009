"""Run an image's containers as strictly as the chart: its user, no capabilities, a read-only root.

`buildah run` cannot make the root read-only, so this module mounts it.
"""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.nodes import eventually

MOUNT = """
root=$1; shift
mount --bind "$root" "$root"
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount --rbind /sys "$root/sys"
mount -t tmpfs -o mode=1777 tmpfs "$root/tmp"
mount -o remount,bind,ro,nosuid "$root"
exec "$@"
"""


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


class Image:
    """An image whose containers share one network, which has only loopback."""

    def __init__(self, name):
        self._container = output("buildah", "from", "--pull-never", name)
        self.root = output("buildah", "mount", self._container)
        self.config = json.loads(output("buildah", "inspect", self._container))["OCIv1"]["config"]
        hold = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
        self._network = subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._network.stdout.readline()

    @contextmanager
    def run(self, *command, user=None, **env):
        """Start a container whose process 1 is the command, by default the image's own."""
        variables = [*self.config["Env"], *(f"{name}={value}" for name, value in env.items())]
        inside = ["chroot", f"--userspec={user or self.config['User']}", "--groups=", self.root]
        inside += ["env", "-i", *variables]
        command = command or [*self.config["Entrypoint"], *self.config["Cmd"]]
        apart = ["nsenter", "-t", str(self._network.pid), "--net"]
        apart += ["unshare", "--mount", "--pid", "--fork"]
        mount = ["sh", "-ec", MOUNT, "sh", self.root]
        container = Container(subprocess.Popen([*apart, *mount, *inside, *command]), inside)
        try:
            yield container
        finally:
            container.end(signal.SIGKILL)

    def close(self):
        self._network.communicate()
        output("buildah", "rm", self._container)


class Container:
    def __init__(self, process, inside):
        self._process, self._inside = process, inside
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        self._pid = int(eventually(children.read_text))
        eventually(lambda: Path(f"/proc/{self._pid}/root").readlink() != Path("/"))

    def exec(self, *command):
        """Run a command in the container, as `kubectl exec` does."""
        enter = ["nsenter", "-t", str(self._pid), "--mount", "--pid", "--net"]
        command = [*enter, *self._inside, *command]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    def python(self, code):
        ended = self.exec("python3", "-c", code)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout.strip()

    def listens(self, port):
        return self.exec("bash", "-c", f": < /dev/tcp/127.0.0.1/{port}").returncode == 0

    def end(self, number=signal.SIGTERM):
        """Signal the container, and return its exit status.

        Process 1 receives only the signals that it handles, and SIGKILL.
        """
        if self._process.poll() is None:
            os.kill(self._pid, number)
        return self._process.wait(timeout=30)
