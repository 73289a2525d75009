"""Measures what a pool that only misses costs real vLLM, when healthy, dead and stalled."""

import ctypes
import itertools
import random
import signal
import threading
import time
from contextlib import ExitStack, contextmanager
from math import inf

import numpy as np

from benchmarks.hit import PEER, peers_store
from benchmarks.measure import Row
from tests.support import models
from tests.support.hosts import need_only_loopback
from tests.support.nodes import Nodes, eventually
from tests.support.vllm.engine import WORKER_IN_CORE, Engine, connector

# Three of SmolLM2-135M's thirty layers, so a request's fixed costs weigh ten times what they would.
SHAPE = {"num_hidden_layers": 3, "hidden_size": 576, "intermediate_size": 1536}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
ROUNDS, ROUNDS_OF_FAULTY_PEER = 40, 5
BATCH, PROMPT_TOKENS, OUTPUT_TOKENS = 4, 260, 8
POOL_BYTES = 256 << 20
"""This has room for every page, so that no save is shed."""
ONSET_S = 4
"""This long after a stall begins, a lookup and a save have each hit their default timeout."""
DEADLINE_S = 15
_seeds = itertools.count()


def flop_per_kv_byte():
    """Return the linear layers' FLOP per KV byte in float32. Llama 3 8B in bfloat16 has 106,000."""
    hidden, head = SHAPE["hidden_size"], SHAPE["head_dim"]
    queries, keys = head * SHAPE["num_attention_heads"], head * SHAPE["num_key_value_heads"]
    return 2 * hidden * (2 * queries + 2 * keys + 3 * SHAPE["intermediate_size"]) / (2 * keys * 4)


def generate(llm, prompts):
    from vllm import SamplingParams

    params = SamplingParams(
        temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True, detokenize=False
    )
    started = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    elapsed = time.perf_counter() - started
    for result in results:
        assert (result.num_cached_tokens, len(result.outputs[0].token_ids)) == (0, OUTPUT_TOKENS)
    return elapsed


def batch_s(engine):
    prompts = [models.tokens(PROMPT_TOKENS, next(_seeds)) for _ in range(BATCH)]
    return engine.call(generate, prompts)


def batch_s_or_never(engine):
    """Time a batch. At the deadline, kill the engine: this and later batches then return inf."""
    deadline = threading.Timer(DEADLINE_S, engine.kill)
    deadline.start()
    try:
        return batch_s(engine)
    except (EOFError, OSError):
        return inf
    finally:
        deadline.cancel()


def take_turns(rounds, engines, timer=batch_s):
    """Return each engine's batch times. The order is shuffled in each round."""
    times, order = {name: [] for name in engines}, random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(engines), len(engines)):
            times[name].append(timer(engines[name]))
    return {name: np.array(each) for name, each in times.items()}


def throughput(times, plain):
    """Return the throughput relative to `plain`. It uses totals, since a median hides pauses."""
    return plain.sum() / times.sum()


def standard_error(times, plain):
    residuals = plain - throughput(times, plain) * times
    return residuals.std(ddof=1) / times.mean() / len(times) ** 0.5


def keep_the_heap(worker):
    """Stop glibc from releasing each step's buffers, which adds 2% of noise between engines."""
    trim_threshold, mmap_threshold = -1, -3
    for option, size_bytes in ((trim_threshold, 1 << 30), (mmap_threshold, 32 << 20)):
        assert ctypes.CDLL(None).mallopt(option, size_bytes)


@contextmanager
def started(folder, name, transfer=None, env=None):
    log = folder / f"{name}.log"
    options = WORKER_IN_CORE | {"dtype": "float32", "env": env, "log": log}
    engine = Engine(str(folder / "model"), transfer, **options)
    try:
        engine.call(lambda llm: llm.collective_rpc(keep_the_heap))
        for _ in range(2):  # an engine's first batches are slow, whatever they are
            batch_s(engine)
        yield engine
    finally:
        engine.kill()


@contextmanager
def peer(folder, name):
    """Yield a MooncakeStoreConnector engine that stores in its own memory, and its master."""
    master, env = peers_store(folder, 0, POOL_BYTES)
    with master, started(folder, name, PEER, env) as engine:
        yield engine, master


def all_in_turn(folder, plain):
    with ExitStack() as stack:
        engines = {"plain": plain, "control": stack.enter_context(started(folder, "control"))}
        engines["peer"], _ = stack.enter_context(peer(folder, "peer"))
        pools = {name: Nodes(folder / name) for name in ("healthy", "dead", "stalled")}
        for name, nodes in pools.items():
            stack.enter_context(nodes).serve(memory=str(POOL_BYTES))
            engines[name] = stack.enter_context(started(folder, name, connector(nodes.dir)))
        pools["dead"].kill()
        with pools["stalled"].stalled():
            onset = []  # paid once, so as a ratio it would show only the length of the run
            while sum(onset) < ONSET_S:
                onset.append(batch_s(engines["stalled"]))
            times = take_turns(ROUNDS, engines)

        # Each pool was in the state that it is named for, all along.
        num_pages = ROUNDS * BATCH * (PROMPT_TOKENS // 128)
        assert pools["healthy"].status()["pages"] >= num_pages
        pools["dead"].serve()
        eventually(lambda: pools["dead"].count("tokens_missed.node_down") >= 128 * num_pages)
        eventually(lambda: pools["stalled"].count("tokens_missed.node_late") >= 128 * num_pages)
    return times, np.array(onset)


def faulty_peer(folder, plain, name, number):
    """Measure MooncakeStoreConnector with a faulty master, alone, as its retries disturb others."""
    with peer(folder, f"{name} peer") as (engine, master):
        master.signal(number)
        engines = {"plain": plain, "peer": engine}
        times = take_turns(ROUNDS_OF_FAULTY_PEER, engines, batch_s_or_never)
    label = f"MooncakeStoreConnector, its master {name}"
    if inf in times["peer"]:
        return Row(f"{label}: hangs for", DEADLINE_S, "s, or longer")
    return Row(label, throughput(times["peer"], times["plain"]), "x no connector")


def run(folder):
    need_only_loopback()
    models.save(folder / "model", "llama", **SHAPE)
    yield Row("the model's arithmetic per byte of KV", flop_per_kv_byte() / 1000, "kFLOP")
    with started(folder, "plain") as engine:
        times, onset = all_in_turn(folder, engine)
        plain = times.pop("plain")
        ratios = {name: throughput(each, plain) for name, each in times.items()}
        num_tokens = BATCH * (PROMPT_TOKENS + OUTPUT_TOKENS)
        yield Row("throughput with no connector", num_tokens / plain.mean(), "tokens/s")
        yield Row("a second engine with no connector", ratios["control"], "x no connector")
        for name in ("healthy", "dead", "stalled"):
            yield Row(f"throughput, the node {name}", ratios[name], "x no connector", at_least=0.97)
        error = max(standard_error(each, plain) for each in times.values())
        yield Row("the greatest standard error of these ratios", error, "")
        yield Row("lost once, as a stall begins", (onset - plain.mean()).sum(), "s")
        yield Row("MooncakeStoreConnector, healthy", ratios["peer"], "x no connector")
        yield faulty_peer(folder, engine, "dead", signal.SIGKILL)
        yield faulty_peer(folder, engine, "stalled", signal.SIGSTOP)
