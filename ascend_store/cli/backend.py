"""`ascend-store backend`."""

import shlex
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ascend_store.core.errors import SettingsError
from ascend_store.settings import format_size, parse_size

app = typer.Typer(help="The stores that join nodes into one pool.", no_args_is_help=True)

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@app.command()
def up(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="mooncake, memcache, yuanrong or redis.")
    ],
    memory: Annotated[str, typer.Option(metavar="SIZE", help="What the store may hold.")] = "1GiB",
) -> None:
    """Run a backend's real servers on loopback, to try it out, until Ctrl-C."""
    from tempfile import TemporaryDirectory

    from ascend_store.backend.driver import find_driver

    try:
        memory_bytes = parse_size(memory)
    except ValueError as error:
        raise SettingsError(f"--memory {memory!r}: {error}") from None
    driver = find_driver(name)
    for number in _ENDINGS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
            signal.signal(number, _interrupt_once)
    with (
        suppress(KeyboardInterrupt),
        TemporaryDirectory(prefix="ascend-store-") as folder,
        driver.servers(Path(folder), "127.0.0.1", memory_bytes) as servers,
    ):
        print(f"{name} is up with {format_size(memory_bytes)}, and logs to {folder}. To use it:")
        print(f"  ascend-store serve --backend {shlex.quote(servers.url)}", flush=True)
        servers.watch()


def _interrupt_once(*_: object) -> None:
    """A second signal must not cut the cleaning up short."""
    for number in _ENDINGS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
