"""A real `vllm serve`, on loopback."""

import json
import os
import random
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.vllm.engine import ENVIRONMENT
from tests.nodes import eventually

OPTIONS = (
    "--host 127.0.0.1 --served-model-name tiny --enforce-eager --skip-tokenizer-init "
    "--max-model-len 4096 --kv-cache-memory-bytes 67108864 --gpu-memory-utilization 0.1 "
    "--enable-prompt-tokens-details --block-size 128"
)


def _spare_port():
    """Below those that the kernel hands out, since vLLM takes many seconds to bind it."""
    while True:
        port = random.SystemRandom().randrange(21_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Server:
    """It starts in the background."""

    def __init__(self, model, transfer, log, *options, **env):
        self._port, self.log = _spare_port(), log.read_text
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *options]
        command += [*OPTIONS.split(), "--port", str(self._port)]
        command += ["--kv-transfer-config", json.dumps(transfer)]
        env = os.environ | ENVIRONMENT | {"VLLM_LOG_STATS_INTERVAL": "0.5"} | env
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, env=env, cwd=Path(__file__).parents[3], stdout=output, stderr=output
            )

    def wait_until_up(self):
        def is_up():
            assert self._process.poll() is None
            with suppress(OSError):
                return self._fetch("/health") == ""

        eventually(is_up, timeout_s=400)

    def complete(self, prompt, max_tokens=8, headers=None, **fields):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"return_token_ids": True, "ignore_eos": True, **fields}
        return json.loads(self._fetch("/v1/completions", json.dumps(body).encode(), headers))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self._fetch("/metrics"))
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def _fetch(self, path, data=None, headers=None):
        url = f"http://127.0.0.1:{self._port}{path}"
        headers = {"Content-Type": "application/json", **(headers or {})}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, data, headers), timeout=120) as reply:
            return reply.read().decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()
        print(self.log()[-8000:])
