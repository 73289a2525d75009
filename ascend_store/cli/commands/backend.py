"""Implements `ascend-store backend up`, which runs a backend's servers for a trial."""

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

app = typer.Typer(help="Try out a backend, the store that nodes share.", no_args_is_help=True)


@app.command()
def up(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="The backend: `mooncake`, `memcache`, `yuanrong` or `redis`."
        ),
    ],
    memory: Annotated[str, typer.Option(metavar="SIZE", help="The backend's capacity.")] = "1GiB",
    as_json: AsJson = False,
) -> None:
    """Run a backend's real servers for a trial, until Ctrl-C.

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
        # The handler must not raise: a fork could swallow the exception, or cleanup be cut short.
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
