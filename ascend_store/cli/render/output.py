"""Printing. Engines and requests choose many of the words, so none is markup or a terminal code."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ascend_store.cli.options import Exit, Json

_PIPE_WIDTH = 10_000


def clean(text: object) -> str:
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in str(text))


def say(text: str) -> None:
    print(clean(text), flush=True)


def warn(text: object) -> None:
    print(f"ascend-store: {clean(text)}", file=sys.stderr)


def table(rows: Iterable[Sequence[object]], *headers: str) -> None:
    """Without headers, all cells but the last are labels. Numbers' headers end in >."""
    grid = Table(box=None, pad_edge=False, show_header=bool(headers))
    for header in headers:
        side = "right" if header.endswith(">") else "left"
        grid.add_column(header.removesuffix(">"), justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        if not grid.columns:
            for _ in row[1:]:
                grid.add_column(style="bold", no_wrap=True)
            grid.add_column(overflow="fold")
        grid.add_row(*(Text(f"{c:,}" if isinstance(c, int) else clean(c)) for c in row))
    if sys.stdout.isatty():
        Console().print(grid)
        return
    console = Console(width=_PIPE_WIDTH)  # so that a row stays one line for grep
    with console.capture() as captured:
        console.print(grid)
    for line in captured.get().splitlines():
        print(line.rstrip())


def finish(answer: Json, as_json: bool, show: Callable[[Json], None]) -> None:
    """Print a command's answer, and end with a status of its own if a node had no part in it."""
    unreached = answer.get("outcome", answer).get("unreached")
    if as_json:
        print(json.dumps(answer, indent=2))
    elif not unreached or any(answer[name] for name in answer if name != "unreached"):
        show(answer)
        if answer.get("more"):
            warn("there are more: raise --limit")
    for node in unreached or ():
        later = "; it will follow when it is back" if "outcome" in answer else ""
        who = f"node {node['node']}" if node["node"] else "the rest of the fleet"
        warn(f"{who} was not reached: {node['error']}{later}")
    if unreached:
        raise typer.Exit(Exit.UNREACHED)


def local_time(time: str | None) -> str:
    """Of a time in UTC, as RFC 3339 writes it. Python 3.10 reads neither its Z nor nanoseconds."""
    if not time:
        return ""
    return f"{datetime.fromisoformat(time[:19] + '+00:00').astimezone():%Y-%m-%d %H:%M:%S}"


def span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size or seconds == size:
            return f"{seconds / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds:.3g} s"


def short(namespace: str) -> str:
    """Every command takes the start of an id."""
    return namespace[:12]
