"""Whether the installed engine has the internals on which an adapter rests."""

import dis
import inspect
import pkgutil
from collections.abc import Iterable

from ascend_store.core.errors import UnsupportedError

Needs = Iterable[tuple[str, str]]
"""A module or `module:Class`, and names in it with spaces between."""


def missing(needs: Needs, package: str = "") -> list[str]:
    """`package` is what the modules' names start with, if they leave that out."""
    return [
        f"{path.replace(':', '.')}.{name}"
        for path, names in needs
        for name in names.split()
        if not _has(package + path, name)
    ]


def refuse_if_lacking(lacks: list[str], user: str, engine: str, advice: str) -> None:
    if lacks:
        raise UnsupportedError(
            f"{user} cannot work with {engine}, which lacks {', '.join(lacks)}. {advice}"
        )


def _has(path: str, name: str) -> bool:
    """An attribute of a class's instances counts if one of its methods sets it."""
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, name):
        return True
    methods = inspect.getmembers(owner, inspect.isfunction) if inspect.isclass(owner) else []
    return any(
        (step.opname, step.argval) == ("STORE_ATTR", name)
        for _, method in methods
        if name in (code := inspect.unwrap(method).__code__).co_names
        for step in dis.get_instructions(code)
    )
