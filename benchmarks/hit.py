"""Measures how much TTFT a pool hit adds to a hit in the engine's own cache, on real vLLM."""

import json
import time
from contextlib import ExitStack, closing, contextmanager

from ascend_store_mooncake import MooncakeDriver
from ascend_store_mooncake.library import TUNING
from benchmarks.measure import Row, medians, memcpy
from tests.support import models
from tests.support.hosts import need_only_loopback
from tests.support.nodes import Nodes, eventually
from tests.support.vllm.engine import Engine, connector

PROMPTS = [models.tokens(2049, seed) for seed in range(3)]
KV_BYTES = 256 << 20
PEER = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}


def first_token(llm, prompt, cached):
    from vllm import SamplingParams

    params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    started = time.perf_counter()
    (result,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
    elapsed = time.perf_counter() - started
    assert result.num_cached_tokens == cached, result.num_cached_tokens
    return elapsed


def forget(engine):
    eventually(lambda: engine.call(lambda llm: llm.reset_prefix_cache()), timeout_s=120)


def wait_for_idle_workers():
    """A vLLM worker spins for a second after its last step, and would take a core from the next."""
    time.sleep(1.2)


def overhead(engine, prompt=PROMPTS[0]):
    wait_for_idle_workers()
    forget(engine)
    return engine.call(first_token, prompt, 2048) - engine.call(first_token, prompt, 2048)


def peers_store(folder, owner_bytes, peer_bytes, master_flags=()):
    """Return Mooncake's servers, not yet started, and MooncakeStoreConnector's environment."""
    servers = MooncakeDriver.servers(folder, "127.0.0.1", owner_bytes)
    servers.members = servers.members[: 2 if owner_bytes else 1]
    servers.members[0].command += master_flags
    config = {"metadata_server": "P2PHANDSHAKE", "protocol": "tcp", "device_name": ""}
    config |= {"master_server_address": servers.url.removeprefix("mooncake://")}
    config |= {"global_segment_size": peer_bytes, "local_buffer_size": 64 << 20}
    config |= {} if peer_bytes else {"mode": "standalone-store"}
    (folder / "mooncake.json").write_text(json.dumps(config))
    # The peer gets the same settings of the library as ours.
    return servers, TUNING | {"MOONCAKE_CONFIG_PATH": str(folder / "mooncake.json")}


@contextmanager
def engines(folder, owner_bytes, peer_bytes, master_flags=()):
    """Yield a Mooncake store's URL, and a function that starts an engine."""
    need_only_loopback()
    model = models.save(folder / "wide", "llama", **models.WIDE)
    servers, env = peers_store(folder, owner_bytes, peer_bytes, master_flags)
    with servers, ExitStack() as stack:

        def start(name, transfer, **changes):
            options = {"model": model, "in_process": False, "kv_cache_memory_bytes": 640 << 20}
            options |= {"env": env, "log": folder / f"{name}.log", **changes}
            engine = Engine(transfer=transfer, **options)
            return stack.enter_context(closing(engine))

        yield servers.url, start


def run(folder):
    with Nodes(folder / "pool") as nodes, engines(folder, 0, 2 * KV_BYTES) as (_, start):
        nodes.serve(memory="512MiB")
        writer = start("writer", connector(nodes.dir))
        ours = start("ours", connector(nodes.dir))
        one_thread = start("one thread", connector(nodes.dir, copy_threads=1))
        peer = start("peer", PEER)
        cold = writer.call(first_token, PROMPTS[0], 0)
        forget(writer)
        writer.close()
        peer.call(first_token, PROMPTS[0], 0)
        for engine in (ours, one_thread):
            engine.ask(PROMPTS[1][:200])  # an engine's first request is slow, whatever it is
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
    yield Row("hit overhead", ratio["ours"], "x memcpy", at_most=1)
    yield Row("hit overhead", ratio["ours"] / ratio["peer"], "x the peer", at_most=0.5)
    yield Row("hit overhead, a new engine's first hit", first / times["memcpy"], "x memcpy")
    yield Row("hit overhead, copy_threads = 1", ratio["one_thread"], "x memcpy")
    yield Row("hit overhead, MooncakeStoreConnector", ratio["peer"], "x memcpy")
