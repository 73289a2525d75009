"""A node's status, for a person."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ascend_store.settings import format_size


def show(state: dict[str, Any]) -> None:
    kind = "embedded" if state["embedded"] else "served"
    used, capacity, leased = (
        format_size(state[f"{name}_bytes"]) for name in ("used", "capacity", "leased")
    )
    rows = [
        (
            "node",
            f"{kind}, process {state['pid']}, up {state['uptime_s']:.0f} s, in {state['dir']}",
        ),
        ("memory", f"{used} of {capacity} used, {leased} leased"),
        ("pages", f"{state['pages']:,}"),
    ]
    for engine in state["engines"]:
        namespace = f"namespace {engine['namespace']}" if engine["namespace"] else "no request yet"
        if engine["fields"].get("weights", "").startswith('"private'):
            namespace += " (private)"
        rows.append(("engine", f"{engine['model']}, {engine['role']}, {namespace}"))
    for name, count in state["counts"].items():
        rows.append((name.replace("_", " ").replace(".", ": "), f"{count:,}"))

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        # Engines choose these words, so they are neither markup nor terminal codes.
        table.add_row(*(Text("".join(filter(str.isprintable, cell))) for cell in row))
    Console().print(table)
