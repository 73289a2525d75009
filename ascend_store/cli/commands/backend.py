"""`ascend-store backend`."""

import json
import shlex
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from ascend_store.cli.options import AsJson, parsed
from ascend_store.core.errors import StoreError
from ascend_store.settings import format_size, parse_size

app = typer.Typer(help="The stores that join nodes into one pool.", no_args_is_help=True)


@app.command()
def up(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="mooncake, memcache, yuanrong or redis.")
    ],
    memory: Annotated[str, typer.Option(metavar="SIZE", help="What the store may hold.")] = "1GiB",
    as_json: AsJson = False,
) -> None:
    """Run a backend's real servers, to try it out, until Ctrl-C.

    Only this host can reach them. Redis also needs a password, from a file that only you can read.
    """
    from tempfile import TemporaryDirectory

    from ascend_store.backend.driver import find_driver

    memory_bytes = parsed(parse_size, "--memory", memory)
    driver = find_driver(name)
    with TemporaryDirectory(prefix="ascend-store-") as folder:
        servers = driver.trial_servers(Path(folder), memory_bytes)
        if servers.warning:
            print(f"ascend-store: warning: {servers.warning}", file=sys.stderr)
        # An exception from the handler could be swallowed in a fork, or cut the cleaning up short.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: servers.cancel())
        try:
            with servers:
                text = f"{name} is up with {format_size(memory_bytes)}, and logs to {folder}. Use:"
                text += f"\n  ascend-store serve --backend {shlex.quote(servers.url)}"
                found = {"url": servers.url, "memory_bytes": memory_bytes, "log_dir": folder}
                print(json.dumps(found) if as_json else text, flush=True)
                servers.watch()
        except StoreError:
            if not servers.members[0].is_cancelled:
                raise
