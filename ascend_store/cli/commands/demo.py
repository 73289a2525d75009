"""Implements `ascend-store demo`: runs two engine processes in turn on a temporary pool."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from ascend_store.compat import module_command
from ascend_store.core.errors import StoreError
from ascend_store.pool_client import node_control
from ascend_store.settings import format_size

_LOG_LINES = 15


def run(model: str, engine: str | None, as_json: bool) -> None:
    """Run the demo and print its TTFT. Raise if nothing is reused or the answers differ."""
    engine = engine or ("vllm" if importlib.util.find_spec("vllm") else "transformers")
    for needed in ("torch", engine):
        if not importlib.util.find_spec(needed):
            raise StoreError(
                f"the demo needs {needed}: install vLLM, or this package with [transformers]"
            )
    console = Console(markup=False, highlight=False, emoji=False, stderr=as_json)
    console.print(f"{model} on {engine}", style="bold")
    with tempfile.TemporaryDirectory(prefix="ascend-store-demo-") as name:
        folder = Path(name, "pool")
        try:
            console.print("\nProcess 1 reads a chapter of the Python language reference.")
            _run_engine(console, folder, "read", engine, model)
            state = node_control.status(folder)
            size = format_size(state["used_bytes"])
            console.print(f"  Process 1 has exited. The pool has {state['pages']} pages, {size}.")
            console.print("\nProcess 2 asks a question about that chapter.")
            result = _run_engine(console, folder, "ask", engine, model)
        finally:
            with suppress(node_control.NoNodeError):
                node_control.stop(folder)

    cold, pooled = result["cold"], result["pooled"]
    same = cold["answer"] == pooled["answer"]
    console.print(
        f"\nQuestion: {result['question']}\nAnswer:   {pooled['answer']}\n\n"
        f"Time to first token, cold           {cold['seconds']:.2f} s\n"
        f"Time to first token, from the pool  {pooled['seconds']:.2f} s"
        f"  ({cold['seconds'] / pooled['seconds']:.0f}x faster)\n"
        f"Tokens reused                       {pooled['reused']:,} of {result['num_tokens']:,}\n"
        f"Answers match                       {'yes' if same else 'no'}"
    )
    if as_json:
        print(json.dumps({"model": model, "engine": engine, "answers_match": same} | result))
    if not pooled["reused"]:
        raise StoreError("the second process found nothing in the pool")
    if not same:
        raise StoreError(f"the answers differ; the cold answer was: {cold['answer']}")


def _run_engine(console: Console, folder: Path, *arguments: str) -> dict[str, Any]:
    """Run one engine process, show its progress, and return its last event.

    The engine's own output is shown only if it fails.
    """
    env = {name: value for name, value in os.environ.items() if "ASCEND_STORE_" not in name}
    env |= {"ASCEND_STORE_DIR": str(folder), "ASCEND_STORE_IDLE_EXIT": "10m"}
    env["ASCEND_STORE_ADMIN_DIR"] = str(folder.with_name("admin"))
    env["ASCEND_STORE_STATE_DIR"] = str(folder.with_name("state"))
    log, event = folder.with_name("engine.log"), {}
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [*module_command("ascend_store.engines.demo"), *arguments],
            stdout=subprocess.PIPE,
            stderr=errors,
            env=env,
        ) as process,
        console.status(""),
    ):
        assert process.stdout is not None
        for event in map(json.loads, process.stdout):
            if "progress" in event:
                console.print(f"  {event['progress']}")
    if process.returncode:
        if "error" not in event:
            print(
                "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES:]),
                file=sys.stderr,
            )
        raise StoreError(event.get("error", "the engine failed; the end of its output is above"))
    return event
