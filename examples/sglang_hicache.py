"""Run an SGLang server that uses the pool as the storage backend of its hierarchical cache.

python examples/sglang_hicache.py [--model MODEL] [--keep] [options for SGLang]

The script sends one prompt twice, and flushes SGLang's own caches in between, so that the second
request hits in the pool. The node outlives the server, so in a second run both requests hit.
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import ProxyHandler, Request, build_opener

PROMPT = "".join(f"Locker {i} holds {i * 7 % 31} coins.\n" for i in range(100)) + "In short,"
POOL = {
    "backend_name": "ascend_store",
    "module_path": "ascend_store.engines.sglang",
    "class_name": "AscendPoolStorage",
}


def launch(model: str, port: int, options: list[str]) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "sglang.launch_server", f"--model-path={model}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--page-size=64"]
    command += ["--enable-hierarchical-cache", "--hicache-storage-backend=dynamic"]
    command += ["--hicache-storage-backend-extra-config", json.dumps(POOL)]
    return subprocess.Popen([*command, *options], stdout=sys.stderr)


def fetch(port: int, path: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    request = Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request) as response:
        return str(response.read().decode())


def wait_until_up(server: "subprocess.Popen[bytes]", port: int) -> None:
    while server.poll() is None:
        with suppress(OSError):
            fetch(port, "/health")
            return
        time.sleep(0.2)
    sys.exit("the server did not start: see its output above")


def send_prompt(port: int) -> None:
    sampling = {"temperature": 0, "max_new_tokens": 16}
    reply = json.loads(fetch(port, "/generate", {"text": PROMPT, "sampling_params": sampling}))
    meta_info = reply["meta_info"]
    loaded = (meta_info.get("cached_tokens_details") or {}).get("storage") or 0
    print(
        f"{loaded} of {meta_info['prompt_tokens']} tokens from the pool: {reply['text']!r}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--keep", action="store_true", help="keep serving afterwards")
    arguments, options = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with launch(arguments.model, arguments.port, options) as server, suppress(KeyboardInterrupt):
        try:
            wait_until_up(server, arguments.port)
            send_prompt(arguments.port)
            fetch(arguments.port, "/flush_cache?timeout=60", {})  # waits for the saves to finish
            send_prompt(arguments.port)
            if arguments.keep:
                server.wait()
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
