"""Generators of several kinds of workload. Each yields prompts as lists of block ids, forever."""

import heapq
import itertools
import random

from ascend_store.features.capacity.replay import ReplayRequest
from ascend_store.protocol.answers import Answer

BLOCK_TOKENS = 512
_ids = itertools.count(1)


def fresh(count):
    return list(itertools.islice(_ids, count))


def trace(chains, count, interval_ms=250):
    chains = enumerate(itertools.islice(chains, count))
    return [ReplayRequest(i * interval_ms, len(ids) * BLOCK_TOKENS, ids) for i, ids in chains]


def conversations(seed=0, gap=60, length=8, go_on=(0.25, 0.8)):
    """Yield conversations. Most end after one turn, and the others are likely to continue.

    `gap`, the time between turns, is counted in requests.
    """
    chance, system, due = random.Random(seed), fresh(1), []
    for now in itertools.count():
        is_later = bool(due) and due[0][0] <= now
        if is_later:
            ids = heapq.heappop(due)[1] + fresh(chance.randint(1, 2))
        else:
            ids = system + fresh(chance.randint(1, 2 * length))
        if chance.random() < go_on[is_later]:
            heapq.heappush(due, (now + gap * chance.lognormvariate(0, 0.7), ids))
        yield ids


def agents(count, seed=0, num_agents=24):
    """Return a trace of agents, whose answers show when their next turn will come.

    A tool's result comes soon after the answer has ended. A human reads a final answer for long.
    """
    chance, requests = random.Random(seed), []
    due = [(chance.uniform(0, 20_000), fresh(6)) for _ in range(num_agents)]
    heapq.heapify(due)
    while len(requests) < count:
        now, ids = heapq.heappop(due)
        reason = "stop" if chance.random() < 0.3 else "tool_calls"
        answer = Answer(int(chance.lognormvariate(4, 1)), reason)
        duration_ms = 10 * answer.num_tokens
        requests.append(
            ReplayRequest(now, len(ids) * BLOCK_TOKENS, ids, answer=answer, duration_ms=duration_ms)
        )
        pause_ms = (10_000 if reason == "stop" else 1000) * chance.lognormvariate(0, 0.4)
        ids = ids + fresh(1) if len(ids) < 20 else fresh(6)
        heapq.heappush(due, (now + duration_ms + pause_ms, ids))
    return requests


def documents(seed=0, count=300, length=8, skew=0.9):
    """Yield questions about documents whose popularity follows Zipf's law."""
    chance = random.Random(seed)
    texts = [fresh(chance.randint(1, 2 * length)) for _ in range(count)]
    weights = list(itertools.accumulate((rank + 1) ** -skew for rank in range(count)))
    while True:
        yield chance.choices(texts, cum_weights=weights)[0] + fresh(chance.randint(0, 2))


def loop(count=100, length=8):
    """Yield the same prompts over and over, as an evaluation does."""
    yield from itertools.cycle([fresh(length) for _ in range(count)])


def flood(seed=0, length=8):
    chance = random.Random(seed)
    while True:
        yield fresh(chance.randint(1, 2 * length))


def recent(seed=0, depth=30, length=8):
    """Yield prompts that are likelier to repeat the more recent they are. LRU is best here."""
    chance, stack = random.Random(seed), []
    while True:
        at = int(chance.expovariate(1 / depth))
        is_old = at < len(stack) and chance.random() < 0.7
        stack.insert(0, stack.pop(at) if is_old else fresh(chance.randint(1, 2 * length)))
        del stack[20 * depth :]
        yield stack[0]


def pairs(seed=0, gap=10, length=8):
    """Yield each prompt exactly twice, as a prefill engine and then a decode engine would."""
    chance, waiting = random.Random(seed), []
    while True:
        waiting.append(fresh(chance.randint(1, 2 * length)))
        yield waiting[-1]
        if len(waiting) > gap:
            yield waiting.pop(chance.randrange(3))


def mixed(*streams, seed=0):
    chance = random.Random(seed)
    while True:
        yield next(chance.choice(streams))


def with_true_hints(requests):
    """Set `is_last` on each request whose last quarter no later request shares."""
    last_use, marked = {}, []
    chains = [list(r.hash_ids[: r.input_length // BLOCK_TOKENS]) for r in requests]
    for i, ids in enumerate(chains):
        last_use |= dict.fromkeys(ids, i)
    for i, (request, ids) in enumerate(zip(requests, chains, strict=True)):
        marked.append(request._replace(is_last=bool(ids) and last_use[ids[len(ids) * 3 // 4]] == i))
    return marked
