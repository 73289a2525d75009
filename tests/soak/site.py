"""Two hosts on one backend. Each has a node with a disk, a dense engine and a hybrid one.

A leak shows only in a process that lives on while its peers come and go. So the first host's node
is never killed and one of its engines is, and the second host's node is killed under an engine
that never is.
"""

import threading
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ascend_store.backend import Servers
from ascend_store.backend.driver import find_driver
from tests.support import hosts as network
from tests.support import models
from tests.support.nodes import Nodes
from tests.support.vllm.engine import WORKER_IN_CORE, Engine, connector

MAX_TOKENS = 1536
MODELS = {"llama": 22, "gemma3": 40}
"""And their blocks, too few for two of the longest requests. The oracle needs float32, in which
vLLM cannot batch a Mamba model on the CPU.
"""
_ENGINE = {"dtype": "float32", "max_model_len": MAX_TOKENS, "max_num_batched_tokens": 512}
# The active conversations total several times the memory and the disk together.
_NODE = {"memory": "12MiB", "disk_size": "24MiB", "tier_timeout": 5}
_BACKEND_BYTES = 256 << 20


class Seat:
    """A slot for one engine, and for the engines that replace it after a kill."""

    def __init__(self, folder, model, host, node, is_mortal):
        self.name, self.model, self.is_mortal = f"{model} on host {host.number}", model, is_mortal
        self.is_busy, self.was_killed = threading.Event(), threading.Event()
        self._arguments = _ENGINE | {
            "model": str(folder / model),
            "transfer": connector(node.dir, autostart=False, lookup_timeout=1),
            "log": folder / f"{model}{host.number}.log",
            "network": host.network,
            "num_gpu_blocks_override": MODELS[model],
        }
        self.start()

    def start(self):
        self.engine = Engine(**WORKER_IN_CORE, disable_log_stats=False, **self._arguments)
        self.was_killed.clear()

    def kill(self):
        engine = self.engine  # once it is known to be killed, the next may start
        self.was_killed.set()
        engine.kill()


class Site(NamedTuple):
    hosts: list[network.Host]
    backend: Servers
    nodes: list[Nodes]
    seats: list[Seat]


@contextmanager
def site(folder, backend):
    for name in MODELS:
        models.save(folder / name, name)
    (folder / backend).mkdir()
    with ExitStack() as stack:
        hosts = stack.enter_context(network.hosts(2))
        servers = find_driver(backend).servers(folder / backend, network.SWITCH, _BACKEND_BYTES)
        made = Site(hosts, stack.enter_context(servers), [], [])
        for host, mortal in zip(hosts, MODELS, strict=True):
            logged = ("sh", "-c", 'exec "$@" >> "$0" 2>&1', folder / f"node{host.number}.log")
            node = stack.enter_context(Nodes(folder / f"pool{host.number}", host.prefix + logged))
            node.serve(disk=folder / f"disk{host.number}", backend=servers.url, **_NODE)
            made.nodes.append(node)
            for model in MODELS:
                made.seats.append(Seat(folder, model, host, node, is_mortal=model == mortal))
                stack.callback(made.seats[-1].kill)
        yield made
