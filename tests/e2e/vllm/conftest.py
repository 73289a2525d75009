import functools
import io
import logging
import os
import threading

import pytest

from tests.support import models
from tests.support.vllm.engine import ENVIRONMENT, ON_GPU, Engine, connector

os.environ.update(ENVIRONMENT)

# Engines that start at the same time can starve a node of CPU for a long time. Whether a short hit
# is loaded would also depend on the machine's load.
PATIENT = {"lookup_timeout": 10, "transfer_timeout": 10, "memory": "128MiB"}
PATIENT["skip_short_hits"] = False
ARGUMENTS = {
    "granite": {"max_num_batched_tokens": 128},  # vLLM's CPU Mamba2 handles one block at a time.
    # vLLM's CPU MLA does not support chunked prefill.
    "deepseek": {"max_num_batched_tokens": 4096},
}


def pytest_runtest_setup(item):
    if ON_GPU and item.name == "test_mla_hits_although_the_engine_has_no_prefix_cache":
        pytest.skip("only the CPU turns MLA's prefix cache off")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    @functools.cache
    def folder(name, seed=0):
        return models.save(tmp_path_factory.mktemp("models") / name, name, seed)

    return folder


@pytest.fixture
def start(model, nodes, tmp_path):
    """Provide a function that starts an engine on a tiny model's name or a folder.

    By default the engine uses the test's pool.
    """
    engines = []

    def start(name, transfer="pool", role="kv_both", settings=None, **arguments):
        if transfer == "pool":
            transfer = connector(nodes.dir, role, **PATIENT | (settings or {}))
        folder = model(name) if name in models.CONFIGS else name
        log = tmp_path / f"engine{len(engines)}.log"
        engines.append(Engine(folder, transfer, log=log, **ARGUMENTS.get(name, {}) | arguments))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
    for log in sorted(tmp_path.glob("engine*.log")):
        print(f"--- {log.name}\n{log.read_text()[-6000:]}")
        assert not (ON_GPU and "portable path" in log.read_text())


@pytest.fixture
def stand_in(model, nodes):
    """Provide a function that starts vLLM's scheduler on stand-in workers and the test's pool."""
    from tests.support.vllm.stand_in import StandIn

    engines = []

    def start(groups, settings=None, transfer=None, **options):
        transfer = transfer or connector(nodes.dir, **PATIENT | (settings or {}))
        engines.append(StandIn(options.pop("model", model("llama")), transfer, groups, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.shutdown()


@pytest.fixture
def gate():
    """Provide a function that blocks a stand-in worker's copies until the returned event is set."""
    gates = []

    def gate(worker, direction):
        device = worker.connector._worker._cache.device
        opened, copy = threading.Event(), getattr(device, direction)

        def held_back(*args):
            assert opened.wait(60)
            copy(*args)

        setattr(device, direction, held_back)
        gates.append(opened)
        return opened

    yield gate
    for opened in gates:
        opened.set()


@pytest.fixture
def said():
    """Provide a function that returns what the package has logged in this process."""
    stream = io.StringIO()
    logger, handler = logging.getLogger("ascend_store"), logging.StreamHandler(stream)
    logger.addHandler(handler)
    yield stream.getvalue
    logger.removeHandler(handler)
