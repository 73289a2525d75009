"""The commands for capacity planning. Each imports what it needs, so that `--help` stays quick."""

from typing import Annotated

import typer

from ascend_store.cli.options import AsJson, OneNode, TargetOptions, command, option, parsed
from ascend_store.compat import StrEnum
from ascend_store.settings import parse_duration

app = typer.Typer()


class KvDtype(StrEnum):
    AUTO = "auto"
    FP8 = "fp8"
    INT8 = "int8"
    FLOAT32 = "float32"


@command(app)
def simulate(
    trace: Annotated[
        str, typer.Argument(metavar="TRACE", help="In Mooncake's format, plain or gzipped, or -.")
    ],
    blocks: Annotated[
        list[str] | None, option("N,...", "Sizes of the pool, such as 3000,5000.")
    ] = None,
    memory: Annotated[
        list[str] | None,
        option("SIZE,...", "Or such as 64GiB,1TiB, with --model or a recorded trace."),
    ] = None,
    policy: Annotated[
        list[str] | None, option("NAME,...", "Of learned, lru and optimal. By default all.")
    ] = None,
    model: Annotated[
        str | None, option("MODEL", "A folder or a name on Hugging Face, for sizes in bytes.")
    ] = None,
    kv_dtype: Annotated[
        KvDtype, typer.Option(help="Of --model's keys and values. auto is 16 bits.")
    ] = KvDtype.AUTO,
    block_tokens: Annotated[
        int, typer.Option(min=1, max=1 << 20, metavar="N", help="Unless the trace says.")
    ] = 512,
    plot: Annotated[str | None, option("FILE", "Draw it too, as .svg, .png or .pdf.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say what a trace of requests would hit, by policy and size."""
    from ascend_store.cli.commands import simulate

    kv_bytes = {KvDtype.AUTO: 2, KvDtype.FLOAT32: 4}.get(kv_dtype, 1)
    simulate.run(trace, blocks, memory, policy, model, kv_bytes, block_tokens, plot, as_json)


@command(app)
def record(
    target: TargetOptions,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Gzipped if it ends in .gz.")],
    node: OneNode = "",
    duration: Annotated[
        str | None, option("TIME", "End after so long. By default at Ctrl-C.")
    ] = None,
    count: Annotated[int, typer.Option(min=0, metavar="N", help="End after so many requests.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
) -> None:
    """Write a trace of a node's requests, with no tokens or text."""
    from ascend_store.cli.commands import record

    duration_s = parsed(parse_duration, "--duration", duration) if duration else float("inf")
    record.run(target, file, node, duration_s, count, force)
