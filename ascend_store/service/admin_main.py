"""The admin process, as its node launches it."""

import asyncio
import ctypes
import os
import signal
import socket

from ascend_store.admin import nodes
from ascend_store.admin.node_client import NodeClient
from ascend_store.admin.rpcs import passthrough, prompts, rules
from ascend_store.admin.rpcs.context import RpcContext
from ascend_store.core.errors import StoreError
from ascend_store.features.miss_analysis import rpcs as explain
from ascend_store.protocol.wire import FatalError
from ascend_store.settings import Settings, load_settings
from ascend_store.utils import logs

_PR_SET_PDEATHSIG = 1


async def main() -> None:
    line = NodeClient(socket.socket(fileno=0))
    if (start := await line.started()) is None or os.getppid() != start.node_pid:
        return
    try:
        settings = load_settings(start.settings, env={})
        logs.start(settings.log_format)
        await _serve(settings, line)
    except (StoreError, ImportError) as error:
        line.send(FatalError(error=str(error)))


async def _serve(settings: Settings, line: NodeClient) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its lines are in neither of the log's formats
    from ascend_store.admin.server.listeners import Listeners

    context = RpcContext(settings, line.rules, await nodes.join(settings.node_name, settings, line))
    parts = (rules, explain, prompts, passthrough)
    rpcs = {name: rpc for part in parts for name, rpc in part.calls(context).items()}
    listeners = Listeners(settings, rpcs, line)
    try:
        if settings.metrics:
            from ascend_store.admin.server import http_server

            http_server.serve(settings, line)
        line.say(is_listening=True, **await listeners.start())
        # Not at the line's end: a node that has died must stay listed in its fleet.
        dismissed = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, dismissed.set)
        await dismissed.wait()
    finally:
        await context.nodes.close()
        await listeners.stop()


if __name__ == "__main__":
    # However the node ends, its successor must find the ports free.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    asyncio.run(main())
