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
    rows += [(name, _tier(state[name])) for name in ("disk", "backend") if name in state]
    rows += [
        ("direct", f"process {rank['pid']}, {_tier(rank)}") for rank in state.get("direct", ())
    ]
    if state.get("lent_bytes"):
        rows.append(("lent", f"{format_size(state['lent_bytes'])} to the backend"))
    elif state.get("to_lend_bytes"):
        rows.append(("lent", f"nothing: {state['lend_error'] or 'waiting for the backend'}"))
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


def _tier(tier: dict[str, Any]) -> str:
    parts = [tier["name"], ": ".join(filter(None, [tier["state"], tier["error"]]))]
    if tier.get("put_error"):
        parts.append(f"takes no pages: {tier['put_error']}")
    if tier.get("scanning"):
        parts.append("finding its files")
    for name, words in (
        ("used_bytes", "{} used"),
        ("get_bytes_per_s", "reads {}/s"),
        ("put_bytes_per_s", "writes {}/s"),
        ("backlog_bytes", "{} to write"),
        ("retired_bytes", "{} retired"),
        ("lent_bytes", "{} lent"),
    ):
        if tier.get(name):
            parts.append(words.format(format_size(tier[name])))
    return ", ".join(parts)
