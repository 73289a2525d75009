"""Generate conversations that move between the engines and reach each engine in bursts.

An engine must finish a burst before it gets the next, since new requests could free a stuck one.
"""

import random
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from tests.soak.oracle import TOLERANCE
from tests.soak.site import MAX_TOKENS
from tests.support.models import tokens

_NUM_CONVERSATIONS = 32
_NUM_SYSTEM_PROMPTS = 4
_MAX_QUESTION, _MAX_REPLY = 300, 64
_CORES_PER_ENGINE = 0.12


class Turn(NamedTuple):
    prompt: list
    num_tokens: int
    arrives_s: float
    aborts_s: float


@dataclass(eq=False)
class _Conversation:
    history: list
    replies: list = field(default_factory=list)
    origins: list = field(default_factory=list)


class Load:
    """One model's conversations, shared by the threads that drive its engines."""

    def __init__(self, oracle, seed, log):
        self._oracle, self._random, self._log = oracle, random.Random(seed), log
        self._lock = threading.Lock()
        self._system_prompts = [self._text(200, 600) for _ in range(_NUM_SYSTEM_PROMPTS)]
        self._idle = [self._begin() for _ in range(_NUM_CONVERSATIONS)]
        self.counts = Counter()
        self.worst_error = 0.0
        self.busy_since = {}

    def drive(self, seat, ending):
        counted = seat.engine.call(_counts)
        while not ending.is_set():
            self.busy_since[seat] = started = time.monotonic()
            own_s = time.thread_time()
            conversations, turns = self._take()
            try:
                seat.engine.call(lambda llm: None)  # it may still be starting
                seat.is_busy.set()
                answers, engine_s = seat.engine.call(_serve, turns)
                counts = seat.engine.call(_counts)
            except (EOFError, OSError):
                assert seat.was_killed.is_set(), f"{seat.name} has died"
                answers, engine_s, counts = [None] * len(turns), 0, Counter()
            seat.is_busy.clear()
            self._count(counts - counted)
            counted = counts
            for each in zip(conversations, turns, answers, strict=True):
                self._go_on(seat, *each)
            del self.busy_since[seat]
            if seat.was_killed.is_set() and not ending.is_set():
                seat.start()
                counted = Counter()
            busy_s = engine_s + time.thread_time() - own_s
            ending.wait(started + busy_s / _CORES_PER_ENGINE - time.monotonic())

    def judge_the_rest(self):
        for conversation in self._idle:
            self._judge(conversation)

    def _take(self):
        with self._lock:
            draw, conversations, turns = self._random, [], []
            for _ in range(draw.randint(3, 8)):
                # Usually pick a conversation that was just active, and sometimes one that has long
                # been idle.
                at = int(len(self._idle) * draw.random() ** 2)
                conversations.append(conversation := self._idle.pop(at))
                prompt = conversation.history + self._text(1, _MAX_QUESTION)
                arrives_s = draw.choice([0, draw.uniform(0, 0.5)])
                aborts_s = arrives_s + draw.random() ** 3 if draw.random() < 0.1 else inf
                turns.append(Turn(prompt, draw.randint(4, _MAX_REPLY), arrives_s, aborts_s))
            return conversations, turns

    def _go_on(self, seat, conversation, turn, answer):
        if answer is None:
            self._count(["requests lost with an engine" if seat.was_killed.is_set() else "aborts"])
        else:
            reply, logprobs, cached = answer
            conversation.history = turn.prompt + reply
            conversation.replies.append((len(turn.prompt), logprobs))
            conversation.origins.append(f"{seat.name} by {self._log.now()}, {cached} tokens cached")
        is_over = len(conversation.history) + _MAX_QUESTION + _MAX_REPLY > MAX_TOKENS
        if is_over:
            self._judge(conversation)
        with self._lock:
            self._idle.insert(0, self._begin() if is_over else conversation)

    def _judge(self, conversation):
        if not conversation.replies:
            return
        errors = self._oracle.errors(conversation.history, conversation.replies)
        for error, origin in zip(errors, conversation.origins, strict=True):
            assert error <= TOLERANCE, f"wrong output, off by {error:.2g}, from {origin}"
        with self._lock:
            self.worst_error = max(self.worst_error, *errors)
        self._count({"requests": len(errors)})

    def _count(self, counts):
        with self._lock:
            self.counts.update(counts)

    def _begin(self):
        return _Conversation(self._random.choice(self._system_prompts))

    def _text(self, shortest, longest):
        return tokens(self._random.randint(shortest, longest), self._random.random())


# These two run in the engine's process.


def _serve(llm, turns):
    """Serve the turns, and return their results and the CPU time taken.

    A turn's result is its tokens, log-probabilities and hit, or None if it was aborted.
    """
    import psutil
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    own = psutil.Process()
    processes = [own, *own.children(recursive=True)]

    def cpu_s():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": 1}
    greedy["output_kind"] = RequestOutputKind.FINAL_ONLY
    engine, started, before_s = llm.llm_engine, time.monotonic(), cpu_s()
    to_come, under_way, answers = dict(enumerate(turns)), {}, [None] * len(turns)
    while to_come or under_way:
        now = time.monotonic() - started
        for i in [i for i, turn in to_come.items() if turn.arrives_s <= now]:
            turn = under_way[i] = to_come.pop(i)
            params = SamplingParams(max_tokens=turn.num_tokens, **greedy)
            engine.add_request(str(i), {"prompt_token_ids": turn.prompt}, params)
        for i in [i for i, turn in under_way.items() if turn.aborts_s <= now]:
            engine.abort_request([str(i)])
            del under_way[i]
        if not under_way:
            time.sleep(0.01)
            continue
        for result in engine.step():
            i, (output,) = int(result.request_id), result.outputs
            reply, expected = list(output.token_ids), under_way.pop(i).num_tokens
            assert (output.finish_reason, len(reply)) == ("length", expected), output
            logprobs = [step[t].logprob for t, step in zip(reply, output.logprobs, strict=True)]
            answers[i] = reply, logprobs, result.num_cached_tokens
    return answers, cpu_s() - before_s


def _counts(llm):
    counts = Counter()
    for metric in llm.get_metrics():
        if metric.name == "vllm:num_preemptions":
            counts["preemptions"] = metric.value
        elif (name := metric.name.partition("vllm:ascend_store_")[2]) and (
            label := metric.labels.get("tier") or metric.labels.get("reason")
        ):
            counts[f"{name}.{label}"] = metric.value
    return counts
