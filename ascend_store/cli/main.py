"""The `ascend-store` command, and those of its commands that start and end processes."""

import io
import json
import os
import sys
from dataclasses import dataclass
from typing import Annotated

import typer

from ascend_store.cli.commands import backend, inspect, manage, plan
from ascend_store.cli.options import AsJson, Config, Exit, Folder, command, option
from ascend_store.compat import StrEnum
from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.settings import load_settings

app = typer.Typer(
    help="A KV-cache pool: what one LLM engine has computed, any other can load.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help takes longer to import than all the rest
)

_EXITS = {
    "INVALID_ARGUMENT": Exit.USAGE,
    "NOT_FOUND": Exit.NOT_FOUND,
    "UNAUTHENTICATED": Exit.DENIED,
    "PERMISSION_DENIED": Exit.DENIED,
}


class DemoEngine(StrEnum):
    VLLM = "vllm"
    TRANSFORMERS = "transformers"


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"ascend-store {version('ascend-store')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Those that go before the command."""


@dataclass(frozen=True)
class ServeFlags:
    """Each is the setting of the same name."""

    memory: Annotated[
        str | None, option("SIZE", "Such as 64GiB. By default a quarter of what is free.")
    ] = None
    eviction: Annotated[str | None, option("learned|lru", "Which pages give way.")] = None
    max_keep: Annotated[
        str | None, option("TIME", "The longest that a request's hint may keep its pages.")
    ] = None
    disk: Annotated[str | None, option("DIR", "Keep pages on disk too, in this folder.")] = None
    disk_size: Annotated[str | None, option("SIZE", "The most that the disk tier takes.")] = None
    backend: Annotated[
        str | None,
        option(
            "URL",
            "The store shared with other hosts: mooncake://, memcache://, yuanrong:// or "
            "redis://, or a bare name for that product's own config file.",
        ),
    ] = None
    backend_memory: Annotated[
        str | None, option("SIZE", "What this host lends to the backend.")
    ] = None
    fleet: Annotated[str | None, option("URL", "The Redis in which nodes find each other.")] = None
    node_name: Annotated[str | None, option("NAME", "By default after the host.")] = None
    state_dir: Annotated[
        str | None, option("DIR", "Keep the rules here. By default under ~/.local/state.")
    ] = None
    metrics: Annotated[
        str | None, option("[HOST:]PORT", "Serve /metrics, /healthz and /readyz here.")
    ] = None
    log_format: Annotated[str | None, option("plain|json", "How it logs.")] = None
    admin: Annotated[str | None, option("[HOST:]PORT", "Serve the admin API here too.")] = None
    admin_dir: Annotated[str | None, option("DIR", "For the API's socket.")] = None
    admin_cert: Annotated[str | None, option("FILE", "The API's TLS certificate.")] = None
    admin_key: Annotated[str | None, option("FILE", "Its key.")] = None
    admin_client_ca: Annotated[str | None, option("FILE", "What signs its clients.")] = None
    admin_token_file: Annotated[str | None, option("FILE", "The admin role's token.")] = None
    admin_read_token_file: Annotated[str | None, option("FILE", "The read-only role's.")] = None
    insecure: Annotated[
        bool | None,
        typer.Option("--insecure", help="Allow --admin beyond loopback without TLS or a token."),
    ] = None
    dir: Folder = None
    config: Config = None


@command(app)
def serve(
    flags: ServeFlags,
    as_json: Annotated[bool, typer.Option("--json", help="As --log-format json.")] = False,
) -> None:
    """Run this host's node until it is stopped."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or numpy starts a thread for each core
    from ascend_store.service import node_process

    given = vars(flags) | {"insecure": flags.insecure or None}
    node_process.run(
        load_settings(given | ({"log_format": "json"} if as_json else {})), embedded=False
    )


@app.command()
def stop(as_json: AsJson = False, folder: Folder = None, config: Config = None) -> None:
    """End the node, once its disk has its pages.

    Running engines may start an embedded one.
    """
    from ascend_store.pool_client import node_control

    try:
        pid = node_control.stop(load_settings({"dir": folder, "config": config}).dir)
        print(json.dumps({"stopped": True, "pid": pid}) if as_json else f"stopped node {pid}")
    except node_control.NoNodeError as error:
        print(json.dumps({"stopped": False}) if as_json else error)


@app.command()
def demo(
    model: Annotated[
        str, typer.Option(help="A chat model's folder, or its name on Hugging Face.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    engine: Annotated[
        DemoEngine | None, typer.Option(help="By default vLLM if it is installed.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Have one process read a text, and another reuse it."""
    from ascend_store.cli.commands.demo import run

    run(model, engine, as_json)


app.registered_commands += inspect.app.registered_commands + manage.app.registered_commands
app.registered_commands += plan.app.registered_commands
app.add_typer(backend.app, name="backend")


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or it logs beside our one line of error
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # names and bars, in a locale that is not UTF-8
    try:
        app(prog_name="ascend-store")
    except StoreError as error:
        from ascend_store.cli.render.output import warn

        warn(error)
        otherwise = Exit.USAGE if isinstance(error, SettingsError) else Exit.FAILED
        sys.exit(_EXITS.get(getattr(error, "code", ""), otherwise))
