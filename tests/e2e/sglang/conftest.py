import functools

import pytest

from tests.support.hosts import need_only_loopback
from tests.support.sglang.server import MODELS, Server, import_on_cpu, save_model

import_on_cpu()


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """Isolate SGLang, which listens on every address and signals its parent on a failure."""
    need_only_loopback()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    @functools.cache
    def folder(name, seed=0):
        return save_model(tmp_path_factory.mktemp("models") / name, name, seed)

    return folder


@pytest.fixture
def start(model, tmp_path):
    """Provide a function that starts a server on a tiny model or a folder, without waiting."""
    servers = []

    def start(name, *options, **env):
        log = tmp_path / f"server{len(servers)}.log"
        servers.append(Server(model(name) if name in MODELS else name, log, *options, **env))
        return servers[-1]

    yield start
    for number, server in enumerate(servers):
        server.close()
        print(f"--- server {number}\n{server.log()[-6000:]}")
