"""The admin process, as its node launches it."""

import asyncio
import ctypes
import os
import signal
import socket

from ascend_store import logs
from ascend_store.admin import changes, explain, nodes, prompts, relayed
from ascend_store.admin.calls import Context
from ascend_store.admin.line import Line
from ascend_store.core.errors import StoreError
from ascend_store.pool.wire import Broken
from ascend_store.settings import Settings, load_settings

_PR_SET_PDEATHSIG = 1


async def main() -> None:
    line = Line(socket.socket(fileno=0))
    if (start := await line.started()) is None or os.getppid() != start.node_pid:
        return
    try:
        settings = load_settings(start.settings, env={})
        logs.start(settings.log_format)
        await _serve(settings, line)
    except (StoreError, ImportError) as error:
        line.send(Broken(error=str(error)))


async def _serve(settings: Settings, line: Line) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its lines are in neither of the log's formats
    from ascend_store.admin.listeners import Listeners

    context = Context(settings, line.rules, await nodes.join(settings.node_name, settings, line))
    parts = (changes, explain, prompts, relayed)
    rpcs = {name: rpc for part in parts for name, rpc in part.calls(context).items()}
    listeners = Listeners(settings, rpcs, line)
    try:
        if settings.metrics:
            from ascend_store.admin import probes

            probes.serve(settings, line)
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
