"""Measures what a 128k-token request costs vLLM's real scheduler, at TP 8 and a million pages."""

import gc
import os
import time
from collections import Counter
from statistics import median

from vllm import SamplingParams
from vllm.v1.request import Request

from benchmarks.measure import Row, seconds
from benchmarks.node import fill
from tests.support import models
from tests.support.nodes import Nodes
from tests.support.vllm.engine import connector
from tests.support.vllm.stand_in import StandIn, StandInWorker, full

NUM_TOKENS, ROUNDS = 128 * 1024, 21
HOOKS = ["on_new_request", "get_num_new_matched_tokens", "update_state_after_alloc"]
HOOKS += ["build_connector_meta", "update_connector_output", "request_finished_all_groups"]
HOOKS += ["may_load_async", "has_pending_push_work", "has_pending_block_frees"]


def time_hooks(engine, spent):
    def timed(name, hook):
        def call(*args):
            started, started_cpu = time.perf_counter(), time.thread_time()
            result = hook(*args)
            ended_cpu, ended = time.thread_time(), time.perf_counter()
            spent["cpu"] += ended_cpu - started_cpu
            spent["wall"] += ended - started
            if name == "on_new_request":
                spent["lookup"] -= started
            elif name == "get_num_new_matched_tokens" and result[0] is not None:
                spent["lookup"] += ended
            return result

        return call

    for name in HOOKS:
        setattr(
            engine.scheduler.connector, name, timed(name, getattr(engine.scheduler.connector, name))
        )


def skip_arithmetic(worker, sequence, count, num_drafts):
    sequence.computed += count
    return [5] if sequence.computed >= sequence.num_known else []


def end_copies_in_each_step(engine):
    """Finish copies within each step, so that in-process workers never hold the scheduler's GIL."""
    execute = engine.model_executor.execute_model

    def execute_and_wait(*args, **kwargs):
        output = execute(*args, **kwargs)
        for worker in engine.workers:
            worker.connector.unregister_kv_caches()
        return output

    engine.model_executor.execute_model = execute_and_wait


def run(folder):
    os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    StandInWorker._forward = skip_arithmetic
    model, spent = models.save(folder / "model", "llama"), Counter()
    samples = {"hash": [], "miss": [], "hit": []}
    with Nodes(folder / "pool") as nodes:
        nodes.serve(memory="4200MiB")
        fill(nodes, 1_000_000)
        options = {
            "ranks": 8,
            "chunk": 8192,
            "max_model_len": NUM_TOKENS + 16,
            "num_blocks": 20_000,
        }
        engine = StandIn(model, connector(nodes.dir), [full()], **options)
        time_hooks(engine, spent)
        end_copies_in_each_step(engine)
        for seed in range(ROUNDS):
            prompt = models.tokens(NUM_TOKENS, seed)
            unhashed = Request("", prompt, SamplingParams(), None)
            samples["hash"].append(seconds(engine.request_block_hasher, unhashed))
            for case, cached in (("miss", 0), ("hit", NUM_TOKENS - 16)):
                assert engine.reset_prefix_cache()
                gc.collect()
                spent.clear()
                assert engine.ask(prompt, 1).cached == cached
                samples[case].append(spent.copy())
        engine.shutdown()

    hashing = median(samples["hash"])
    yield Row("vLLM hashes 128k tokens", hashing * 1000, "ms")
    for case in ("miss", "hit"):
        cpu, wall, lookup = (
            median(sample[name] for sample in samples[case]) / hashing
            for name in ("cpu", "wall", "lookup")
        )
        yield Row(f"scheduler thread, {case}", cpu, "x hashing", at_most=0.1)
        yield Row(f"scheduler thread, {case}, with its wait for the node", wall, "x hashing")
        yield Row(f"whole lookup, {case}", lookup, "x hashing", at_most=0.25)
