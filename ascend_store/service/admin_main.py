"""Assembles the admin process, which its node starts. The admin API's features plug in here."""

import asyncio
import os
import signal
import socket
from functools import partial

from ascend_store.admin.node_client import NodeClient
from ascend_store.admin.nodes import Nodes, SingleNode
from ascend_store.admin.rpcs import passthrough, prompts, rules
from ascend_store.admin.rpcs.context import Rpc, RpcContext, RpcModule
from ascend_store.core.errors import StoreError
from ascend_store.features.miss_analysis import rpcs as miss_analysis
from ascend_store.features.miss_analysis.similar_namespaces import count_with_near_misses
from ascend_store.protocol.wire import FatalError
from ascend_store.settings import Settings, load_settings
from ascend_store.utils import logs
from ascend_store.utils.parent_death import signal_on_parent_death

_RPC_MODULES: tuple[RpcModule, ...] = (
    rules.calls,
    prompts.calls,
    passthrough.calls,
    miss_analysis.calls,
)


async def main() -> None:
    """Serve a node's admin API until SIGTERM. The node starts this process, and passes it a socket
    to the node as stdin.
    """
    node_client = NodeClient(socket.socket(fileno=0))
    start = await node_client.started()
    if start is None or os.getppid() != start.node_pid:
        return
    try:
        settings = load_settings(start.settings, env={})
        logs.start(settings.log_format)
        await _serve(settings, node_client)
    except (StoreError, ImportError) as error:
        node_client.send(FatalError(error=str(error)))


async def _serve(settings: Settings, node_client: NodeClient) -> None:
    # gRPC's own log lines ignore `log_format`, so silence them. It reads this variable on import.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from ascend_store.admin.server.listeners import Listeners

    context = RpcContext(settings, node_client.rules, _nodes(settings, node_client))
    rpcs: dict[str, Rpc] = {}
    for module in _RPC_MODULES:
        rpcs |= module(context)
    listeners = Listeners(settings, rpcs, node_client)
    try:
        if settings.metrics:
            from ascend_store.admin.server import http_server

            http_server.serve(settings, node_client, partial(count_with_near_misses, context.rules))
        node_client.update_status(is_listening=True, **await listeners.start())
        # Only SIGTERM leads to a clean shutdown, in which the node leaves its fleet. A closed
        # socket does not, because a node that has crashed must stay listed there.
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        await terminated.wait()
    finally:
        await context.nodes.close()
        await listeners.stop()


def _nodes(settings: Settings, node_client: NodeClient) -> Nodes:
    """Return the object through which the admin API reaches nodes. It reaches only this process's
    own node, or every node of the fleet if the setting `fleet` is set.
    """
    own_node = SingleNode(settings.node_name, node_client)
    if not settings.fleet:
        return own_node
    from ascend_store.features.fleet.fleet import Fleet  # It needs the optional package redis.

    return Fleet(own_node, settings, node_client)


if __name__ == "__main__":
    signal_on_parent_death()  # However the node ends, its successor must find the ports free.
    asyncio.run(main())
