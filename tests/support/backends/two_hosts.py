"""Fixtures that start vLLM engines on two hosts, each of which is a network namespace."""

from contextlib import ExitStack, closing

import pytest

from tests.support import hosts as network
from tests.support.vllm.engine import Engine, connector

PATIENT = {"autostart": False, "lookup_timeout": 10, "transfer_timeout": 10}


@pytest.fixture(scope="module")
def hosts():
    with network.hosts(2) as made:
        yield made


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("h")  # Yuanrong's sockets need a short path


@pytest.fixture
def start(folder):
    with ExitStack() as stack:

        def start(model, host, transfer=None, **options):
            transfer = transfer or connector(folder / f"pool{host.number}", **PATIENT)
            log = folder / f"engine{host.number}.log"
            stack.callback(lambda: print(log.read_text()[-5000:]))
            engine = Engine(model, transfer, log=log, network=host.network, **options)
            return stack.enter_context(closing(engine))

        yield start


def compute(engine, prompt, num_hit):
    """Return the answer after a hit in the engine's own cache, which a pool hit must equal."""
    assert engine.ask(prompt).cached == 0
    own_hit = engine.ask(prompt)
    assert own_hit.cached == num_hit
    engine.forget()
    return own_hit
