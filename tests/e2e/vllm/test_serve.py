"""The README's line, as a user would run it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.e2e.pip.test_demo import run_demo
from tests.e2e.vllm.engine import DEFAULTS
from tests.e2e.vllm.server import Server
from tests.models import tokens
from tests.nodes import eventually

LINE = '{"kv_connector": "AscendPoolConnector", "kv_role": "kv_both"}'
# As in a container with Docker's default /dev/shm.
SMALL_SHM = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
SMALL_SHM += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]


def test_vllm_serve_hits_what_another_process_computed(start, nodes, model, tmp_path):
    log, env = tmp_path / "serve.log", {"ASCEND_STORE_DIR": str(nodes.dir)}
    with Server(model("llama"), json.loads(LINE), log, **env) as server:
        server.wait_until_up()
        assert nodes.status()["embedded"]
        writer = start("llama")
        writer.ask(tokens(1000))
        own_hit = writer.ask(tokens(1000))
        reply = server.complete(tokens(1000))
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == own_hit.cached == 896
        assert reply["choices"][0]["token_ids"] == own_hit.tokens
        eventually(lambda: server.metric("vllm:external_prefix_cache_hits_total") == 896)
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
