"""Generated traces, of several natures. Each is an endless stream of chains of block ids."""

import heapq
import itertools
import random

from ascend_store.features.capacity.replay import ReplayRequest

BLOCK_TOKENS = 512
_ids = itertools.count(1)


def fresh(count):
    return list(itertools.islice(_ids, count))


def trace(chains, count, interval_ms=250):
    chains = enumerate(itertools.islice(chains, count))
    return [ReplayRequest(i * interval_ms, len(ids) * BLOCK_TOKENS, ids) for i, ids in chains]


def conversations(seed=0, gap=60, length=8, go_on=(0.25, 0.8)):
    """Most end after one turn, and those that do not are likely to go on. Gaps are in requests."""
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


def documents(seed=0, count=300, length=8, skew=0.9):
    """Questions about documents whose popularity follows Zipf's law."""
    chance = random.Random(seed)
    texts = [fresh(chance.randint(1, 2 * length)) for _ in range(count)]
    weights = list(itertools.accumulate((rank + 1) ** -skew for rank in range(count)))
    while True:
        yield chance.choices(texts, cum_weights=weights)[0] + fresh(chance.randint(0, 2))


def loop(count=100, length=8):
    """An evaluation that runs the same prompts over and over."""
    yield from itertools.cycle([fresh(length) for _ in range(count)])


def flood(seed=0, length=8):
    chance = random.Random(seed)
    while True:
        yield fresh(chance.randint(1, 2 * length))


def recent(seed=0, depth=30, length=8):
    """The more recent a prompt, the likelier it is to come again: here LRU is the best policy."""
    chance, stack = random.Random(seed), []
    while True:
        at = int(chance.expovariate(1 / depth))
        is_old = at < len(stack) and chance.random() < 0.7
        stack.insert(0, stack.pop(at) if is_old else fresh(chance.randint(1, 2 * length)))
        del stack[20 * depth :]
        yield stack[0]


def pairs(seed=0, gap=10, length=8):
    """Each prompt comes exactly twice, as from a prefill engine and then a decode engine."""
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
    """Mark each request that no later one goes on from: none has any of its last quarter."""
    last_use, marked = {}, []
    chains = [list(r.hash_ids[: r.input_length // BLOCK_TOKENS]) for r in requests]
    for i, ids in enumerate(chains):
        last_use |= dict.fromkeys(ids, i)
    for i, (request, ids) in enumerate(zip(requests, chains, strict=True)):
        marked.append(request._replace(is_last=bool(ids) and last_use[ids[len(ids) * 3 // 4]] == i))
    return marked
