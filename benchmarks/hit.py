"""What a hit from the pool costs beyond the engine's own hit, on real vLLM."""

import importlib.util
import json
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from ctypes.util import find_library
from pathlib import Path

from benchmarks.measure import Row, medians, memcpy
from tests import models
from tests.e2e.vllm.engine import Engine, connector
from tests.nodes import Nodes, eventually

WIDE = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8}
WIDE |= {"head_dim": 128, "hidden_size": 64, "intermediate_size": 64}
PROMPT = models.tokens(2049)
KV_BYTES = 256 << 20
MASTER_PORT = 50051


def first_token(llm, cached):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    started = time.perf_counter()
    (result,) = llm.generate([{"prompt_token_ids": PROMPT}], params, use_tqdm=False)
    elapsed = time.perf_counter() - started
    assert result.num_cached_tokens == cached, result.num_cached_tokens
    return elapsed


def forget(engine):
    eventually(lambda: engine.call(lambda llm: llm.reset_prefix_cache()), timeout_s=120)


def overhead(engine):
    forget(engine)
    return engine.call(first_token, 2048) - engine.call(first_token, 2048)


@contextmanager
def mooncake(folder):
    """Its clients listen on every address, so `make bench` runs with only a loopback device."""
    assert socket.if_nameindex() == [(1, "lo")], "run this through `make bench`"
    assert find_library("ibverbs"), "Mooncake needs libibverbs: see docs/performance.md"
    master = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
    master.chmod(0o755)
    flags = ["--rpc_address=127.0.0.1", f"--rpc_port={MASTER_PORT}", "--metrics_host=127.0.0.1"]
    config = {
        "metadata_server": "P2PHANDSHAKE",
        "master_server_address": f"127.0.0.1:{MASTER_PORT}",
    }
    config |= {"protocol": "tcp", "device_name": "", "global_segment_size": 2 * KV_BYTES}
    (folder / "mooncake.json").write_text(json.dumps(config | {"local_buffer_size": 64 << 20}))

    def is_up():
        with suppress(OSError), socket.create_connection(("127.0.0.1", MASTER_PORT)):
            return True

    with subprocess.Popen([master, *flags], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_up)
            yield {"MOONCAKE_CONFIG_PATH": str(folder / "mooncake.json")}
        finally:
            process.kill()


def run(folder):
    model = models.save(folder / "wide", "llama", **WIDE)
    with Nodes(folder / "pool") as nodes, mooncake(folder) as env, ExitStack() as stack:
        nodes.serve(memory="512MiB")

        def start(name, transfer):
            options = {"kv_cache_memory_bytes": 640 << 20, "log": folder / f"{name}.log"}
            engine = Engine(model, transfer, in_process=False, env=env, **options)
            return stack.enter_context(closing(engine))

        writer = start("writer", connector(nodes.dir))
        ours = start("ours", connector(nodes.dir))
        one_thread = start("one thread", connector(nodes.dir, copy_threads=1))
        peer = start("peer", {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"})
        cold = writer.call(first_token, 0)
        forget(writer)
        writer.close()
        peer.call(first_token, 0)
        for engine in (ours, one_thread):
            engine.ask(PROMPT[-200:])  # an engine's first request is slow, whatever it is
        first = overhead(ours)
        times = medians(
            21,
            memcpy=memcpy(KV_BYTES),
            ours=lambda: overhead(ours),
            one_thread=lambda: overhead(one_thread),
            peer=lambda: overhead(peer),
        )
    ratio = {name: value / times["memcpy"] for name, value in times.items()}
    yield Row("memcpy of 256 MiB", times["memcpy"] * 1000, "ms")
    yield Row("time to first token, cold", cold, "s")
    yield Row("hit overhead", ratio["ours"], "x memcpy", at_most=min(1.3, ratio["peer"]))
    yield Row("hit overhead, a new engine's first hit", first / times["memcpy"], "x memcpy")
    yield Row("hit overhead, copy_threads = 1", ratio["one_thread"], "x memcpy")
    yield Row("hit overhead, MooncakeStoreConnector", ratio["peer"], "x memcpy")
