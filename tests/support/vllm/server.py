"""A real `vllm serve`, on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.serving import Http, spare_port
from tests.support.vllm.engine import ENVIRONMENT

OPTIONS = (
    "--host 127.0.0.1 --served-model-name tiny alias --enforce-eager --skip-tokenizer-init "
    "--max-model-len 4096 --kv-cache-memory-bytes 67108864 --gpu-memory-utilization 0.1 "
    "--enable-prompt-tokens-details --block-size 128"
)


class Server(Http):
    """A `vllm serve` process that starts in the background."""

    def __init__(self, model, transfer, log, *options, **env):
        super().__init__(spare_port(), log)
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *options]
        command += [*OPTIONS.split(), "--port", str(self.port)]
        command += ["--kv-transfer-config", json.dumps(transfer)]
        env = os.environ | ENVIRONMENT | {"VLLM_LOG_STATS_INTERVAL": "0.5"} | env
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, env=env, cwd=Path(__file__).parents[3], stdout=output, stderr=output
            )

    @property
    def pid(self):
        return self._process.pid

    def wait_until_up(self):
        self.wait_for(lambda: self.fetch("/health") == "", lambda: self._process.poll() is None)

    def complete(self, prompt, max_tokens=8, headers=None, **fields):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"return_token_ids": True, "ignore_eos": True, **fields}
        return self.post("/v1/completions", body, headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()
        print(self.log()[-8000:])
