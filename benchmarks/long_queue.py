"""Measures vLLM's real `schedule()` with a queue of 1,000 requests that all miss.

The requests have 256 prompt tokens, and arrive at once. The engine runs 16 at a time on stand-in
workers, for 200 steps of at least 10 ms each. With long answers, about every third step admits a
request. With answers of 4 tokens, every step admits four requests and starts their saves.

The wall-clock time of every `schedule()` is compared with that of an engine without a connector,
for a node with only memory and, if `redis-server` is installed, for one with Redis as its backend.
"""

import gc
import shutil
import time
from itertools import cycle
from statistics import mean, median

from ascend_store.backend import Servers
from benchmarks.measure import Row
from benchmarks.scheduler import end_copies_in_each_step, skip_arithmetic
from tests.support import models
from tests.support.backends import redis_servers
from tests.support.nodes import Nodes
from tests.support.vllm.engine import connector
from tests.support.vllm.stand_in import StandIn, StandInWorker, full

NUM_REQUESTS, NUM_TOKENS, NUM_STEPS, STEP_S = 1000, 256, 200, 0.01
ANSWERS = {"long answers": range(16, 80), "short answers": [4]}


def schedule_times(model, transfer, lengths):
    """Return the duration of each call of `schedule()` after the requests have arrived."""
    engine = StandIn(model, transfer, [full()], chunk=1040, num_blocks=20_000)
    if transfer is not None:
        end_copies_in_each_step(engine)
    for extra in range(2):  # The engine hashes its weights, and then catches up with the node.
        engine.ask(models.tokens(NUM_TOKENS, NUM_REQUESTS + extra))
    schedule, times = engine.scheduler.schedule, []

    def timed(*args, **kwargs):
        started = time.perf_counter()
        output = schedule(*args, **kwargs)
        times.append(time.perf_counter() - started)
        return output

    engine.scheduler.schedule = timed
    prompts = [models.tokens(NUM_TOKENS, seed) for seed in range(NUM_REQUESTS)]
    gc.collect()
    gc.freeze()  # as vLLM's engine core does, once it has started
    for prompt, max_tokens in zip(prompts, cycle(lengths)):
        engine.add(prompt, max_tokens)
    for _ in range(NUM_STEPS):
        engine.turn()
        time.sleep(STEP_S)
    gc.unfreeze()
    engine.shutdown()
    return times


def compare(name, model, alone, folder, **settings):
    for answers, lengths in ANSWERS.items():
        with Nodes(folder / f"{name}-{len(lengths)}") as nodes:
            nodes.serve(**settings)
            nodes.settled()
            transfer = connector(nodes.dir, cache_prefix=f"run{len(lengths)}")
            times = schedule_times(model, transfer, lengths)
        for average in (median, mean):
            label = f"1,000 queued misses, {answers}, {name}, {average.__name__}"
            yield Row(label, average(times) / average(alone[answers]), "x no pool", at_most=2)


def run(folder):
    StandInWorker._forward = skip_arithmetic
    model = models.save(folder / "model", "llama")
    alone = {answers: schedule_times(model, None, lengths) for answers, lengths in ANSWERS.items()}
    for answers, times in alone.items():
        yield Row(f"1,000 queued requests, {answers}, no pool, median", median(times) * 1000, "ms")
    yield from compare("memory", model, alone, folder)
    if shutil.which("redis-server"):
        redis = redis_servers.server()
        with Servers(folder, "", [redis]):
            url = f"redis://{redis_servers.where(redis)}"
            yield from compare("Redis", model, alone, folder, backend=url)
