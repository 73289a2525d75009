"""Run a vLLM prefill server and a decode server, which transfer KV cache only through the pool.

python examples/vllm_prefill_decode.py [--model MODEL] [--keep] [options for `vllm serve`]
"""

import argparse
import json
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

PROMPT = "".join(f"Locker {i} holds {i * 7 % 31} coins.\n" for i in range(100)) + "In short,"


class Server:
    def __init__(self, model: str, role: str, port: int, options: list[str]) -> None:
        self.port = port
        transfer = {
            "kv_connector": "AscendPoolConnector",
            "kv_role": role,
            "kv_connector_extra_config": {"handover": True},
        }
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        command += ["--host=127.0.0.1", f"--port={self.port}", "--max-model-len=4096"]
        command += ["--gpu-memory-utilization=0.4", "--enable-prompt-tokens-details"]
        command += ["--kv-transfer-config", json.dumps(transfer), *options]
        self._process = subprocess.Popen(command, stdout=sys.stderr)

    def wait_until_up(self) -> None:
        while self._process.poll() is None:
            with suppress(OSError):
                self.fetch("/health")
                return
            time.sleep(0.2)
        sys.exit("a server did not start: see its output above")

    def fetch(self, path: str, body: object = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"Content-Type": "application/json"}
        with build_opener(ProxyHandler({})).open(Request(url, data, headers)) as response:
            return str(response.read().decode())

    def post(self, path: str, body: object) -> Any:
        return json.loads(self.fetch(path, body))

    def tokens_loaded(self) -> int:
        pattern = r"^vllm:external_prefix_cache_hits_total\S* (\S+)"
        return int(sum(map(float, re.findall(pattern, self.fetch("/metrics"), re.MULTILINE))))

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()


def proxy(prefill: Server, decode: Server, body: dict[str, Any]) -> Any:
    """Act as the proxy: run the prefill, and pass its `kv_transfer_params` to the decode server."""
    to_prefill = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    params = prefill.post("/v1/completions", body | to_prefill)["kv_transfer_params"]
    return decode.post("/v1/completions", body | {"kv_transfer_params": params})


def converse(prefill: Server, decode: Server) -> None:
    tokens: list[int] = []
    for turn, text in enumerate([PROMPT, "\nAnd which locker holds the most?"], 1):
        tokens += prefill.post("/tokenize", {"prompt": text})["tokens"]
        before = prefill.tokens_loaded(), decode.tokens_loaded()
        body = {"prompt": tokens, "max_tokens": 300, "ignore_eos": True, "return_token_ids": True}
        answer = proxy(prefill, decode, body)["choices"][0]
        print(
            f"Turn {turn}: {len(tokens)} tokens. From the pool,",
            f"prefill loaded {prefill.tokens_loaded() - before[0]}",
            f"and decode {decode.tokens_loaded() - before[1]}.",
        )
        print(f"  {answer['text'][:70]!r}", flush=True)
        tokens += answer["token_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ports", type=int, nargs=2, default=[8100, 8200])
    parser.add_argument("--keep", action="store_true", help="keep serving, for your own proxy")
    arguments, options = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        servers = []
        for role, port in zip(("kv_producer", "kv_consumer"), arguments.ports, strict=True):
            servers.append(Server(arguments.model, role, port, options))
            stack.callback(servers[-1].stop)
            # Start one at a time, so that each server measures the device's free memory correctly.
            servers[-1].wait_until_up()
        prefill, decode = servers
        converse(prefill, decode)
        if arguments.keep:
            print(f"Prefill is on port {prefill.port}, and decode on {decode.port}.", flush=True)
            signal.pause()


if __name__ == "__main__":
    main()
