"""Measures vLLM's real `schedule()` while it works off 1,000 queued requests that all miss.

The requests have 256 prompt tokens and 4 output tokens, and arrive at once. The engine runs 16 at a
time on stand-in workers, and each step lasts at least 10 ms, so most requests wait for seconds. The
wall-clock time of every `schedule()` is compared with that of an engine without a connector, for a
node with only memory and, if `redis-server` is installed, for one with Redis as its backend.
"""

import gc
import shutil
import time
from statistics import mean, median

from ascend_store.backend import Servers
from benchmarks.measure import Row
from benchmarks.scheduler import end_copies_in_each_step, skip_arithmetic
from tests.support import models
from tests.support.backends import redis_servers
from tests.support.nodes import Nodes
from tests.support.vllm.engine import connector
from tests.support.vllm.stand_in import StandIn, StandInWorker, full

NUM_REQUESTS, NUM_TOKENS, STEP_S = 1000, 256, 0.01


def schedule_times(model, transfer):
    """Return the duration of each call of `schedule()`, from the burst's arrival to its end."""
    engine = StandIn(model, transfer, [full()], chunk=1040, num_blocks=20_000)
    if transfer is not None:
        end_copies_in_each_step(engine)
    engine.ask(models.tokens(NUM_TOKENS, seed=NUM_REQUESTS))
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
    for prompt in prompts:
        engine.add(prompt, max_tokens=4)
    while engine.scheduler.has_unfinished_requests():
        engine.turn()
        time.sleep(STEP_S)
    gc.unfreeze()
    engine.shutdown()
    return times


def compare(name, model, alone, folder, **settings):
    with Nodes(folder) as nodes:
        nodes.serve(**settings)
        nodes.settled()
        times = schedule_times(model, connector(nodes.dir))
    for average in (median, mean):
        label = f"schedule(), 1,000 queued misses, {name}, {average.__name__}"
        yield Row(label, average(times) / average(alone), "x no pool", at_most=2)


def run(folder):
    StandInWorker._forward = skip_arithmetic
    model = models.save(folder / "model", "llama")
    alone = schedule_times(model, None)
    yield Row("schedule(), 1,000 queued misses, no pool, median", median(alone) * 1000, "ms")
    yield from compare("memory", model, alone, folder / "memory")
    if shutil.which("redis-server"):
        redis = redis_servers.server()
        with Servers(folder, "", [redis]):
            url = f"redis://{redis_servers.where(redis)}"
            yield from compare("Redis", model, alone, folder / "redis", backend=url)
