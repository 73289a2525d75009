"""Distinguish wrong KV from rounding.

Batches, chunks and hits all change the order of an engine's sums, so no two runs are bitwise equal,
and one different token would make them diverge for good. So the reference generates nothing. It is
fed the tokens that the engines chose, and must give each the log-probability that they gave it. In
float32, rounding changes that by far less than `TOLERANCE`, and one wrong block by far more.
"""

import threading

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import tokens
from tests.support.vllm.engine import device_class

TOLERANCE = 1e-3


class Oracle:
    """The model on Transformers, with no cache: it shares no code with the engines or the pool."""

    def __init__(self, folder):
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self._lock = threading.Lock()

    def errors(self, history, replies):
        """Return each reply's largest error, using one forward pass for the whole conversation.

        A reply is its start position and its log-probabilities.
        """
        ids = torch.tensor(history)
        with self._lock, torch.inference_mode():
            expected = self._model(ids[None, :-1], use_cache=False).logits[0].log_softmax(-1)
        errors = []
        for start, logprobs in replies:
            rows = expected[start - 1 :][: len(logprobs)]
            chosen = rows.gather(1, ids[start:][: len(logprobs), None])[:, 0]
            # The engines sample greedily, so their token must also have the highest
            # log-probability.
            off = torch.stack([chosen, rows.amax(1)]) - torch.tensor(logprobs)
            errors.append(off.abs().nan_to_num(torch.inf).max().item())
        return errors

    def errors_of_wrong_loads(self, engine):
        """Return, for each group of layers, the error if one block loads as zeros.

        This is the control.
        """
        errors = []
        for group in range(engine.call(_count_groups)):
            prompt = tokens(1100, seed=f"control {group}")
            engine.call(lambda llm, *args: llm.collective_rpc(_spoil_a_load, args=args), group)
            for _ in range(20):  # on a crowded host a lookup may be late
                answer = engine.ask(prompt)
                engine.forget()
                if answer.cached:
                    break
            assert answer.cached, "the control's prompt never hit"
            errors += self.errors(prompt + answer.tokens, [(len(prompt), answer.logprobs)])
        return errors


def _count_groups(llm):
    return llm.collective_rpc(lambda w: len(w.model_runner.kv_cache_config.kv_cache_groups))[0]


def _spoil_a_load(worker, group):
    device = device_class()

    def load_once(self, route, block_ids, stored, load=device.load):
        load(self, route, block_ids, stored)
        if route.group == group:
            device.load = load
            zeros = np.zeros((route.offsets + route.sizes).max(), np.uint8)
            load(self, route, block_ids[:1], np.full_like(stored[:1], zeros.ctypes.data))

    device.load = load_once
