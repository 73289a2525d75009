"""Writes the tables of docs/reference/ from the code. Run it with `make docs`.

A page marks each generated section with `<!-- BEGIN GENERATED name ... -->` and
`<!-- END GENERATED -->`. The text outside those marks is written by hand and is left as it is.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from ascend_store import settings
from ascend_store.admin.server import metrics
from ascend_store.cli.main import app
from ascend_store.cli.options import PromptOptions, TargetOptions
from ascend_store.core import reasons

REFERENCE = Path(__file__).resolve().parents[1] / "docs" / "reference"
_ROOT = typer.main.get_command(app)
_SECTION = re.compile(r"<!-- BEGIN GENERATED (\S+).*?<!-- END GENERATED -->", re.DOTALL)
_OPTION_GROUPS = {
    PromptOptions: "[prompt options](#prompts)",
    TargetOptions: "[connection options](#a-remote-node)",
}
"""Options that many commands share, which the page lists only once."""


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(headers), "|" + "---|" * len(headers), *map(line, rows)])


def _settings() -> str:
    sections = []
    for reader in settings.Reader:
        rows = []
        for name, spec in settings.SPECS.items():
            if spec.reader is reader:
                meaning = spec.description
                if spec.guide:
                    link = os.path.relpath(REFERENCE.parent / spec.guide, REFERENCE)
                    meaning += f" [More]({link})"
                rows.append((f"`{name}`", settings.describe_default(name), meaning))
        sections += [f"## Read by {reader.value}", _table(("Name", "Default", "Meaning"), rows)]
    return "\n\n".join(sections)


def _metrics() -> str:
    rows = []
    for name, spec in metrics.METRICS.items():
        suffix = "_total" if spec.kind == "counter" else ""
        labels = ", ".join(f"`{label}`" for label in spec.labels)
        rows.append((f"`{name}{suffix}`", spec.kind, labels, spec.help))
    return _table(("Metric", "Type", "Labels", "Meaning"), rows)


def _reasons(advice: Mapping[reasons.Reason, reasons.Advice]) -> str:
    rows = ((f"`{reason}`", each.detail, each.remedy) for reason, each in advice.items())
    return _table(("Reason", "Meaning", "Remedy"), rows)


def _commands(group: Any = _ROOT, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the full name and Typer's description of each command, in the order of `--help`."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def _paragraphs(command: Any) -> list[str]:
    return [" ".join(text.split()) for text in inspect.cleandoc(command.help).split("\n\n")]


def _command_index() -> str:
    rows = (
        (f"[`{name}`](#ascend-store-{name.replace(' ', '-')})", _paragraphs(command)[0])
        for name, command in _commands()
    )
    return _table(("Command", "What it does"), rows)


def _command_details() -> str:
    parts = []
    for name, command in _commands():
        parts += [f"### `ascend-store {name}`", *_paragraphs(command)]
        own = {parameter.name: parameter for parameter in command.params}
        shared = []
        for group, link in _OPTION_GROUPS.items():
            names = {field.name for field in fields(group)}
            if names <= own.keys():
                shared.append(link)
                own = {key: parameter for key, parameter in own.items() if key not in names}
        if own:
            parts.append(_parameter_table(own.values()))
        if shared:
            parts.append(f"It takes the {' and the '.join(shared)}.")
    return "\n\n".join(parts)


def _option_group(group: type) -> str:
    names = {field.name for field in fields(group)}
    command = dict(_commands())["locate"]  # It takes every group.
    return _parameter_table(each for each in command.params if each.name in names)


def _parameter_table(parameters: Iterable[Any]) -> str:
    return _table(("Option", "Meaning"), ((_usage(each), _meaning(each)) for each in parameters))


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"`{parameter.metavar}`"
    usage, _ = parameter.get_help_record(typer.Context(_ROOT))
    # Typer's releases differ in the brackets that they put around a list of choices.
    usage = re.sub(r" [<\[](.*)[>\]]$", r" \1", usage)
    return f"`{usage}`"


def _meaning(parameter: Any) -> str:
    text: str = parameter.help
    if parameter.default:
        text += f" Default: `{getattr(parameter.default, 'value', parameter.default)}`."
    if parameter.envvar:
        text += f" Variable: `{parameter.envvar}`."
    return text


_SECTIONS: dict[str, tuple[str, Callable[[], str]]] = {
    "settings": ("settings.py", _settings),
    "metrics": ("admin/server/metrics.py", _metrics),
    "pages-absent": ("core/reasons.py", lambda: _reasons(reasons.PAGES_ABSENT)),
    "pages-not-loaded": ("core/reasons.py", lambda: _reasons(reasons.PAGES_NOT_LOADED)),
    "save-dropped": ("core/reasons.py", lambda: _reasons(reasons.SAVE_DROPPED)),
    "command-index": ("cli/", _command_index),
    "command-details": ("cli/", _command_details),
    "prompt-options": ("cli/options.py", lambda: _option_group(PromptOptions)),
    "connection-options": ("cli/options.py", lambda: _option_group(TargetOptions)),
}
"""The source in ascend_store/ of each section, and the function that renders the section."""


def generate() -> dict[Path, str]:
    """Return the text that each page with a generated section should have. No file is changed."""
    unused = set(_SECTIONS)

    def render(match: re.Match[str]) -> str:
        name = match[1]
        unused.discard(name)
        source, render_section = _SECTIONS[name]
        begin = f"<!-- BEGIN GENERATED {name} (edit ascend_store/{source}, then `make docs`) -->"
        return f"{begin}\n\n{render_section()}\n\n<!-- END GENERATED -->"

    pages = {}
    for page in sorted(REFERENCE.glob("*.md")):
        text, num_sections = _SECTION.subn(render, page.read_text(encoding="utf-8"))
        if num_sections:
            pages[page] = text
    if unused:
        raise LookupError(f"no page in {REFERENCE} has the sections {sorted(unused)}")
    return pages


if __name__ == "__main__":
    for page, text in generate().items():
        page.write_text(text, encoding="utf-8")
