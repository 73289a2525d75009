"""Helpers that run the real `ascend-store` command."""

import json
import os
import re
import subprocess
from contextlib import contextmanager

from tests.support.nodes import COMMAND


class Cli:
    """Runs commands against the node in `folder`, if one is given."""

    def __init__(self, folder=None, **env):
        self.env = os.environ | {"ASCEND_STORE_DIR": str(folder or "")} | env

    def run(self, *arguments, status=0, stdin=""):
        command = [*COMMAND, *map(str, arguments)]
        result = subprocess.run(
            command, input=stdin, capture_output=True, text=True, env=self.env, timeout=120
        )
        assert result.returncode == status and "Traceback" not in result.stderr, result
        return result

    def text(self, *arguments, **options):
        return self.run(*arguments, **options).stdout

    def json(self, *arguments, **options):
        return json.loads(self.text(*arguments, "--json", **options))

    def error(self, *arguments, status):
        result = self.run(*arguments, "--json", status=status)
        assert not result.stdout and result.stderr.count("\n") == 1, result
        return result.stderr

    def start(self, *arguments, **options):
        options = options or {"stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([*COMMAND, *map(str, arguments)], env=self.env, **options)

    @contextmanager
    def recording(self, file, *options):
        """Run `record` for the whole `with` block. Its output is left in the process's `ended`."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with self.start("record", file, "--json", *options, **pipes) as process:
            try:
                assert "recording to" in (line := process.stderr.readline()), line
                yield process
                process.terminate()
                summary, errors = process.communicate(timeout=120)
            finally:
                process.kill()
        self.ended = process.returncode, json.loads(summary), errors


def run_demo(*arguments):
    result = subprocess.run([*COMMAND, "demo", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    reused, total = (
        int(n.replace(",", ""))
        for n in re.search(r"reused +(\S+) of (\S+)", result.stdout).groups()
    )
    assert total - 160 < reused < total
    assert re.search(r"Answers match +yes", result.stdout)
    return result.stdout
