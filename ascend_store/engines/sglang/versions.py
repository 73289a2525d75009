"""Whether the installed SGLang has the internals on which an adapter rests."""

import inspect
import pkgutil
import re
from collections.abc import Iterable

from ascend_store.core.errors import UnsupportedError

TESTED = "0.5.23"

Needs = Iterable[tuple[str, str]]
"""A module or `module:Class` under `sglang.srt`, and names in it with spaces between."""


def check_installed(needs: Needs, user: str = "the pool") -> list[str]:
    """A warning if the version is untested. Raises if its interface does not fit."""
    from sglang import __version__

    advice = f"It is tested on SGLang {TESTED}"
    missing = [
        f"{path.replace(':', '.')}.{name}"
        for path, names in needs
        for name in names.split()
        if not _has(f"sglang.srt.{path}", name)
    ]
    if missing:
        raise UnsupportedError(
            f"{user} cannot work with SGLang {__version__}, which lacks {', '.join(missing)}. "
            + advice
        )
    if re.fullmatch(rf"{re.escape(TESTED)}(\.post\d+)?(\+.*)?", __version__):
        return []
    return [f"SGLang {__version__} is untested, though it has all that {user} needs. {advice}"]


def _has(path: str, name: str) -> bool:
    """An attribute of a class's instances counts if one of its methods names it."""
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    if hasattr(owner, name):
        return True
    methods = inspect.getmembers(owner, inspect.isfunction) if inspect.isclass(owner) else []
    return any(name in inspect.unwrap(method).__code__.co_names for _, method in methods)
