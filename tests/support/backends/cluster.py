"""Two hosts with a node each, and a real backend between them."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ascend_store.backend import Servers, free_port
from ascend_store.backend.driver import find_driver
from ascend_store_yuanrong import worker
from tests.support.hosts import SWITCH
from tests.support.nodes import Nodes

BACKENDS = ["mooncake", "yuanrong", "redis"]


class Cluster(NamedTuple):
    servers: Servers
    nodes: list[Nodes]

    def settled(self):
        for node in self.nodes:
            node.settled()

    def empty_the_memory(self):
        self.settled()
        for node in self.nodes:
            node.restart()
        self.settled()


def _servers(name, hosts, folder, memory_bytes):
    """Return the backend's servers, and the URL by which each host reaches them."""
    if name != "yuanrong":
        servers = find_driver(name).servers(folder, SWITCH, memory_bytes)
        return servers, [servers.url] * len(hosts)
    workers, metastore = [], (hosts[0].address, 2379)
    for host in hosts:
        address = (host.address, free_port(SWITCH))
        server = worker(folder, address, metastore, memory_bytes, is_head=host is hosts[0])
        server.command = [*host.prefix, *server.command]
        workers.append(server)
    return Servers(folder, "", workers), ["yuanrong://{}:{}".format(*w.address) for w in workers]


@contextmanager
def cluster(name, hosts, folder, memory="64MiB", memory_bytes=256 << 20):
    (folder / name).mkdir()
    servers, urls = _servers(name, hosts, folder / name, memory_bytes)
    with servers, ExitStack() as stack:
        nodes = [stack.enter_context(Nodes(folder / f"pool{h.number}", h.prefix)) for h in hosts]
        for node, url in zip(nodes, urls, strict=True):
            node.serve(memory, backend=url)
        made = Cluster(servers, nodes)
        made.settled()
        yield made
