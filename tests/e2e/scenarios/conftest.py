"""Provide engines with production settings, for whichever vLLM and platform are installed.

Engines are slow to start, so the tests of one file share a node, and a pair of engines for each
executor. docs/internals/testing.md lists the settings in which the CPU platform differs from
production.
"""

import itertools
from dataclasses import dataclass
from importlib.metadata import version

import pytest

from tests.e2e.vllm.conftest import PATIENT, model, start  # noqa: F401
from tests.soak.oracle import TOLERANCE, Oracle
from tests.support.models import tokens
from tests.support.nodes import Nodes
from tests.support.vllm.engine import EXECUTORS, ON_ASCEND, Engine, connector

BLOCK = 128 if ON_ASCEND else 32
"""The default on an NPU. CUDA's is 16, and the CPU's kernels take nothing nearer to that."""
CACHE_TOKENS = 1536
PRODUCTION = {} if ON_ASCEND else {"block_size": BLOCK, "dtype": "float32"}
IS_ASYNC = ON_ASCEND or not version("vllm").startswith("0.23.")
"""Async scheduling is production's default. The CPU runner of 0.23 would need CUDA for it."""
PRODUCTION["env"] = {"TEST_ASYNC_SCHEDULING": "1" if IS_ASYNC else None, "PYTHONHASHSEED": None}
ROUNDING = 0.05 if ON_ASCEND else TOLERANCE
"""How far a log-probability may be from Transformers'. An NPU computes in 16 bits."""
_seeds = itertools.count()


def new_prompt(length):
    """Return a prompt that no test has used."""
    return tokens(length, seed=f"scenario {next(_seeds)}")


def error_of(oracle, prompt, answer):
    """Return how far the answer is from the one that Transformers gives with no cache at all."""
    (error,) = oracle.errors(prompt + answer.tokens, [(len(prompt), answer.logprobs)])
    return error


@dataclass
class Site:
    """A node and two engines."""

    node: Nodes
    first: Engine
    second: Engine
    oracle: Oracle

    def is_right(self, prompt, answer):
        return error_of(self.oracle, prompt, answer) < ROUNDING


def open_site(folder, model_folder, executor, roles, **settings):
    """Yield a `Site`, for a fixture."""
    options = PRODUCTION | EXECUTORS[executor] | {"served_model_name": "tiny"}
    options |= {"num_gpu_blocks_override": CACHE_TOKENS // BLOCK + 1, "max_model_len": 1024}
    options["skip_tokenizer_init"] = False
    logs = [folder / f"engine{i}.log" for i in range(2)]
    with Nodes(folder / "pool") as node:
        node.serve()
        first, second = (
            Engine(
                model_folder,
                connector(node.dir, role, **PATIENT | settings),
                log=log,
                disable_log_stats=False,
                **options,
            )
            for role, log in zip(roles, logs, strict=True)
        )
        yield Site(node, first, second, Oracle(model_folder))
        first.close()
        second.close()
    for log in logs:
        print(f"--- {log.name}\n{log.read_text()[-6000:]}")


@pytest.fixture(scope="module", params=list(EXECUTORS))
def site(request, tmp_path_factory, model):  # noqa: F811
    folder = tmp_path_factory.mktemp("site")
    yield from open_site(folder, model("llama"), request.param, ["kv_both"] * 2)
