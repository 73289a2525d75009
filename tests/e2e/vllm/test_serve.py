"""The README's line, as a user would run it."""

import json
import os
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

from tests.e2e.pip.test_demo import run_demo
from tests.e2e.vllm.engine import DEFAULTS
from tests.models import tokens
from tests.nodes import eventually

LINE = '{"kv_connector": "AscendPoolConnector", "kv_role": "kv_both"}'
OPTIONS = (
    "--host 127.0.0.1 --served-model-name tiny --enforce-eager --skip-tokenizer-init "
    "--max-model-len 4096 --kv-cache-memory-bytes 67108864 --gpu-memory-utilization 0.1 "
    "--enable-prompt-tokens-details"
)
# As in a container with Docker's default /dev/shm.
SMALL_SHM = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
SMALL_SHM += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]


def test_vllm_serve_hits_what_another_process_computed(start, nodes, model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def fetch(path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=120
        ) as reply:
            return reply.read().decode()

    def is_up():
        assert server.poll() is None
        with suppress(OSError):
            return fetch("/health") == ""

    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model("llama")]
    command += [*OPTIONS.split(), "--port", str(port), "--kv-transfer-config", LINE]
    env = os.environ | {"ASCEND_STORE_DIR": str(nodes.dir)}
    with subprocess.Popen(command, env=env) as server:
        try:
            eventually(is_up, timeout_s=300)
            assert nodes.status()["embedded"]
            writer = start("llama")
            writer.ask(tokens(1000))
            own_hit = writer.ask(tokens(1000))
            body = {"model": "tiny", "prompt": tokens(1000), "max_tokens": 8, "temperature": 0}
            reply = json.loads(
                fetch("/v1/completions", body | {"return_token_ids": True, "ignore_eos": True})
            )
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == own_hit.cached == 896
            assert reply["choices"][0]["token_ids"] == own_hit.tokens
            hits = "vllm:external_prefix_cache_hits_total"
            eventually(
                lambda: any(
                    m.startswith(hits) and m.endswith(" 896.0")
                    for m in fetch("/metrics").splitlines()
                )
            )
        finally:
            server.terminate()
    assert nodes.status()["pages"] == 7


def test_the_embedded_node_needs_no_room_in_dev_shm(start, nodes, model):
    program = (
        "import json, sys, vllm; from tests.models import tokens\n"
        "vllm.LLM(**json.loads(sys.argv[1])).generate({'prompt_token_ids': tokens(1000)})"
    )
    arguments = DEFAULTS | {"model": model("llama"), "kv_transfer_config": json.loads(LINE)}
    # In one process, since vLLM's own queues between several do not fit there.
    env = os.environ | {"ASCEND_STORE_DIR": str(nodes.dir), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [*SMALL_SHM, sys.executable, "-c", program, json.dumps(arguments)]
    subprocess.run(command, env=env, cwd=Path(__file__).parents[3], check=True)
    eventually(lambda: nodes.status()["resident_bytes"] > 64 << 20)
    assert start("llama").ask(tokens(1000)).cached == 896


def test_the_demo_runs_on_vllm_where_that_is_installed():
    assert "on vllm" in run_demo()
