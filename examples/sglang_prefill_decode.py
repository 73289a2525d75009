"""Run an SGLang prefill server and a decode server, which transfer KV cache through the pool.

python examples/sglang_prefill_decode.py [--model MODEL] [--keep] [options for SGLang]
"""

import argparse
import json
import re
import secrets
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

PROMPT = "".join(f"Locker {i} holds {i * 7 % 31} coins.\n" for i in range(100)) + "In short,"


class Server:
    def __init__(self, model: str, mode: str, port: int, options: list[str]) -> None:
        self.port = port
        command = [sys.executable, "-m", "sglang.launch_server", f"--model-path={model}"]
        command += ["--host=127.0.0.1", f"--port={port}", "--page-size=64", "--enable-metrics"]
        command += ["--mem-fraction-static=0.4", f"--disaggregation-mode={mode}"]
        command += ["--disaggregation-transfer-backend=ascend_store"]
        self._process = subprocess.Popen([*command, *options], stdout=sys.stderr)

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

    def megabytes_sent(self) -> float:
        pattern = r"^sglang:kv_transfer_total_mb_sum\S* (\S+)"
        return sum(map(float, re.findall(pattern, self.fetch("/metrics"), re.MULTILINE)))

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()


def route(prefill: Server, decode: Server, bootstrap_port: int, body: dict[str, Any]) -> Any:
    """Act as the router: send the request to both servers at once, with one bootstrap room."""
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": bootstrap_port}
    body = body | room | {"bootstrap_room": 1 + secrets.randbits(62)}
    with ThreadPoolExecutor() as threads:
        try:
            _, answer = threads.map(lambda each: each.fetch("/generate", body), (prefill, decode))
        except HTTPError as error:
            sys.exit(error.read().decode())
    return json.loads(answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ports", type=int, nargs=2, default=[30000, 30001])
    parser.add_argument("--bootstrap-port", type=int, default=8998)
    parser.add_argument("--keep", action="store_true", help="keep serving, for your own router")
    arguments, options = parser.parse_known_args()
    options.append(f"--disaggregation-bootstrap-port={arguments.bootstrap_port}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        servers = []
        for mode, port in zip(("prefill", "decode"), arguments.ports, strict=True):
            servers.append(Server(arguments.model, mode, port, options))
            stack.callback(servers[-1].stop)
            # Start one at a time, so that each server measures the device's free memory correctly.
            servers[-1].wait_until_up()
        prefill, decode = servers
        before = prefill.megabytes_sent()
        body = {"text": PROMPT, "sampling_params": {"temperature": 0, "max_new_tokens": 16}}
        answer = route(prefill, decode, arguments.bootstrap_port, body)
        print(
            f"{answer['meta_info']['prompt_tokens']} tokens,",
            f"{prefill.megabytes_sent() - before:.1f} MiB through the pool: {answer['text']!r}",
            flush=True,
        )
        if arguments.keep:
            print(f"Prefill is on port {prefill.port}, and decode on {decode.port}.", flush=True)
            signal.pause()


if __name__ == "__main__":
    main()
