"""Test an MLA model and a Mamba hybrid on real vllm-ascend, in bfloat16 as users serve them.

Engines are slow to start, so the tests of one model share a node and three engines. Each test has
its own prompts, and leaves the engines as it found them.
"""

from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import pytest

from tests.e2e.vllm.conftest import PATIENT
from tests.soak.oracle import Oracle
from tests.support.models import tokens
from tests.support.nodes import Nodes, eventually
from tests.support.vllm.engine import Answer, Engine, connector, device_class

MLA, HYBRID = "deepseek", "qwen3.5"
"""Their blocks have 128 and 256 tokens."""
NUM_GROUPS = {MLA: 1, HYBRID: 4}
"""KV cache groups. The hybrid has one for each of its layers."""
MODELS = [MLA] if version("vllm-ascend").startswith("0.23.") else [MLA, HYBRID]
"""On vLLM 0.23 the pool refuses Mamba models."""
ROUNDING = 0.1
"""How far bfloat16 may move a log-probability from the one that Transformers gives in float32."""


class Deployment(NamedTuple):
    name: str
    node: Nodes
    writer: Engine
    reader: Engine
    tp2_engine: Engine
    transformers: Oracle

    def error(self, prompt, answer):
        """Return how far the answer's tokens and their log-probabilities are from Transformers'."""
        return self.transformers.errors(prompt + answer.tokens, [(len(prompt), answer.logprobs)])[0]


@pytest.fixture(scope="module", params=MODELS)
def deployment(request, model, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("deployment")
    with ExitStack() as stack:
        node = stack.enter_context(Nodes(folder / "pool"))
        node.serve("256MiB")

        def start(label, **arguments):
            log = folder / f"{label}.log"
            stack.callback(lambda: print(f"--- {label}\n{log.read_text()[-6000:]}"))
            engine = Engine(
                model(name),
                connector(node.dir, **PATIENT),
                log=log,
                dtype="bfloat16",
                max_model_len=1024,
                max_num_batched_tokens=256,  # so that the prompts are prefilled in chunks
                kv_cache_memory_bytes=32 << 20,
                **arguments,
            )
            stack.callback(engine.close)
            return engine

        yield Deployment(
            name,
            node,
            start("writer"),
            start("reader"),
            start("tp2_engine", tensor_parallel_size=2, in_process=False),
            Oracle(model(name)),
        )
        eventually(lambda: node.status()["leased_bytes"] == 0)


def load_zeros(load, device, route, block_ids, addresses):
    zeros = np.zeros((route.offsets + route.sizes).max(), np.uint8)
    load(device, route, block_ids, np.full_like(addresses, zeros.ctypes.data))


def load_garbage_and_fail(load, device, route, block_ids, addresses):
    """Fill the blocks with NaNs and then fail, as a copy that stops halfway might."""
    nans = np.full((route.offsets + route.sizes).max(), 0xFF, np.uint8)
    load(device, route, block_ids, np.full_like(addresses, nans.ctypes.data))
    raise OSError("an injected fault")


@contextmanager
def faulty_loads(engine, group, fault):
    """Make the engine's worker load the blocks of one KV cache group through `fault`."""

    def install(llm):
        device = device_class()
        real_load = device.real_load = device.load

        def load(self, route, *args):
            if route.group == group:
                return fault(real_load, self, route, *args)
            return real_load(self, route, *args)

        device.load = load

    engine.call(install)
    try:
        yield
    finally:
        engine.call(lambda llm: setattr(device_class(), "load", device_class().real_load))


def compute_and_save(engine, prompt):
    """Put the prompt in the pool, and leave nothing of it in the engine's own cache."""
    assert engine.ask(prompt, max_tokens=1).cached == 0
    engine.forget()  # which also waits for the saves


def test_a_pool_hit_equals_the_engines_own_hit(deployment):
    prompt = tokens(600, "same layout")
    cold = deployment.writer.ask(prompt)
    with faulty_loads(deployment.writer, 0, load_zeros):  # so this hit cannot be the pool's
        own_hit = deployment.writer.ask(prompt)
    deployment.writer.forget()
    assert (cold.cached, own_hit.cached) == (0, 512)
    assert deployment.reader.ask(prompt) == own_hit

    # The stand-in's operators are right, both with a hit and without one.
    assert deployment.error(prompt, cold) < ROUNDING
    assert deployment.error(prompt, own_hit) < ROUNDING


def test_wrong_pages_in_any_group_change_the_answer(deployment):
    """This is the control for the other tests: the engine really uses what the pool loads."""
    prompt = tokens(514, "control")
    compute_and_save(deployment.writer, prompt)
    for group in range(NUM_GROUPS[deployment.name]):
        with faulty_loads(deployment.reader, group, load_zeros):
            answer = deployment.reader.ask(prompt, max_tokens=4)
        deployment.reader.forget()
        assert answer.cached == 512
        assert deployment.error(prompt, answer) > ROUNDING


def test_one_rank_reads_what_two_ranks_wrote(deployment):
    # The prompt ends just after the hit, since a convolution's state lasts for three tokens.
    prompt = tokens(513, "two ranks")
    assert deployment.tp2_engine.ask(prompt, max_tokens=1).cached == 0
    own_hit = deployment.tp2_engine.ask(prompt)
    deployment.tp2_engine.forget()
    assert own_hit.cached == 512
    assert deployment.tp2_engine.ask(prompt) == own_hit  # this time from the pool

    # One rank sums in a different order than two, so its answer is not bitwise equal.
    answer = deployment.reader.ask(prompt)
    assert answer.cached == 512
    assert deployment.error(prompt, answer) < ROUNDING


def test_two_ranks_read_what_one_rank_wrote(deployment):
    prompt = tokens(513, "one rank")
    compute_and_save(deployment.writer, prompt)
    answer = deployment.tp2_engine.ask(prompt)
    assert answer.cached == 512
    assert deployment.error(prompt, answer) < ROUNDING


def test_a_follow_up_turn_resumes_from_what_was_saved_while_decoding(deployment):
    question = tokens(250, "conversation")
    reply = deployment.writer.ask(question, max_tokens=12)
    deployment.writer.forget()

    # Given the reply up to one token past the block's end, the reader decodes the very same rest.
    rest = deployment.reader.ask(question + reply.tokens[:7], max_tokens=5)
    assert rest == Answer(256, reply.tokens[7:], reply.logprobs[7:])
    deployment.reader.forget()

    follow_up = question + reply.tokens + tokens(20, "follow-up")
    answer = deployment.reader.ask(follow_up)
    assert answer.cached == 256
    assert deployment.error(follow_up, answer) < ROUNDING


def generate(llm, prompt):
    """Return why the request finished, and its tokens. `Engine.ask` allows it no failure."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, detokenize=False)
    (result,) = llm.generate([{"prompt_token_ids": prompt}], greedy, use_tqdm=False)
    return result.outputs[0].finish_reason, list(result.outputs[0].token_ids)


def test_a_failed_load_never_reaches_an_answer(deployment):
    """The request is recomputed, also for a hybrid, for which the engine's policy is `fail`."""
    node, reader = deployment.node, deployment.reader
    for group in {0, NUM_GROUPS[deployment.name] - 1}:  # a hybrid's groups are of two kinds
        prompt = tokens(300, f"failed load {group}")
        cold = deployment.writer.ask(prompt)
        deployment.writer.forget()
        failed_tokens = node.count("tokens_missed.copy_failed") + 256
        with faulty_loads(reader, group, load_garbage_and_fail):
            outcome = reader.call(generate, prompt)
        assert outcome == ("length", cold.tokens)
        eventually(lambda n=failed_tokens: node.count("tokens_missed.copy_failed") == n)

        # The engine keeps serving, and has kept none of the garbage in its own cache.
        retry = reader.ask(prompt)
        assert retry.cached == 256
        assert deployment.error(prompt, retry) < ROUNDING
