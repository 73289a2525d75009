"""The commands. Each imports what it needs, so that `--help` stays quick."""

import json
import os
import sys
from enum import StrEnum
from typing import Annotated

import typer

from ascend_store.cli.backend import app as backend_app
from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.settings import load_settings

app = typer.Typer(
    help="A KV-cache pool: what one LLM engine has computed, any other can load.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(backend_app, name="backend")

Folder = Annotated[
    str | None,
    typer.Option("--dir", metavar="DIR", help="The node's folder, as in ASCEND_STORE_DIR."),
]
Config = Annotated[str | None, typer.Option(metavar="FILE", help="A TOML file of settings.")]


class Engine(StrEnum):
    VLLM = "vllm"
    TRANSFORMERS = "transformers"


@app.command()
def serve(
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Such as 64GiB. By default a quarter of what is free."),
    ] = None,
    disk: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep pages on disk too, in this folder.")
    ] = None,
    disk_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most that the disk tier takes.")
    ] = None,
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The store shared with other hosts: mooncake://, memcache://, yuanrong:// or "
            "redis://, or a bare name for that product's own config file.",
        ),
    ] = None,
    backend_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="What this host lends to the backend.")
    ] = None,
    fleet: Annotated[
        str | None, typer.Option(metavar="URL", help="The Redis in which nodes find each other.")
    ] = None,
    node_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default after the host.")
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve /metrics, /healthz, /readyz.")
    ] = None,
    log_format: Annotated[str | None, typer.Option(metavar="plain|json")] = None,
    admin: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve the admin API here too.")
    ] = None,
    admin_dir: Annotated[str | None, typer.Option(metavar="DIR")] = None,
    admin_cert: Annotated[str | None, typer.Option(metavar="FILE")] = None,
    admin_key: Annotated[str | None, typer.Option(metavar="FILE")] = None,
    admin_client_ca: Annotated[str | None, typer.Option(metavar="FILE")] = None,
    admin_token_file: Annotated[str | None, typer.Option(metavar="FILE")] = None,
    admin_read_token_file: Annotated[str | None, typer.Option(metavar="FILE")] = None,
    insecure: Annotated[bool, typer.Option("--insecure")] = False,
    folder: Folder = None,
    config: Config = None,
) -> None:
    """Run this host's node until it is stopped."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or numpy starts a thread for each core
    from ascend_store.node import service

    given = {"memory": memory, "dir": folder, "config": config}
    given |= {"disk": disk, "disk_size": disk_size}
    given |= {"backend": backend, "backend_memory": backend_memory}
    given |= {"fleet": fleet, "node_name": node_name, "metrics": metrics, "log_format": log_format}
    given |= {"admin": admin, "admin_dir": admin_dir, "admin_client_ca": admin_client_ca}
    given |= {"admin_cert": admin_cert, "admin_key": admin_key}
    given |= {"admin_token_file": admin_token_file, "admin_read_token_file": admin_read_token_file}
    given |= {"insecure": "true" if insecure else None}
    service.run(load_settings(given), embedded=False)


@app.command()
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print it for a program.")] = False,
    folder: Folder = None,
    config: Config = None,
) -> None:
    """Show the node's tiers, its engines, and its hits and misses."""
    from ascend_store.cli.status import show
    from ascend_store.pool import control

    directory = load_settings({"dir": folder, "config": config}).dir
    state = {"dir": str(directory)} | control.started_status(directory)
    if as_json:
        print(json.dumps(state, indent=2))
    else:
        show(state)


@app.command()
def stop(folder: Folder = None, config: Config = None) -> None:
    """End the node, once its disk has its pages. Running engines may start an embedded one."""
    from ascend_store.pool import control

    try:
        print(f"stopped node {control.stop(load_settings({'dir': folder, 'config': config}).dir)}")
    except control.NoNodeError as error:
        print(error)


@app.command()
def demo(
    model: Annotated[
        str, typer.Option(help="A chat model's folder, or its name on Hugging Face.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    engine: Annotated[
        Engine | None, typer.Option(help="By default vLLM if it is installed.")
    ] = None,
) -> None:
    """Have one process read a long text, and a second answer from the pool."""
    from ascend_store.cli.demo import run

    run(model, engine)


@app.command()
def doctor(
    device: Annotated[
        bool,
        typer.Option("--device", help="Save and load pages on this host's NPU, GPU or else CPU."),
    ] = False,
    size: Annotated[
        str, typer.Option("--size", metavar="SIZE", help="How much KV that copies at a time.")
    ] = "256MiB",
) -> None:
    """Show the versions that matter, and check that the device works with the pool."""
    from ascend_store.cli import doctor

    doctor.show_versions()
    if device:
        doctor.check_device(size)
    else:
        print("Nothing was checked: add --device.")


def main() -> None:
    try:
        app()
    except StoreError as error:
        print(f"ascend-store: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingsError) else 1)
