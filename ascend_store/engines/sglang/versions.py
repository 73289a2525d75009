"""Checks whether the installed SGLang is one that the integration can work with."""

import re
from collections.abc import Iterable

from ascend_store.engines.installed import refuse_if_lacking
from ascend_store.engines.sglang import hooks

TESTED = "1.0.1"


def installed() -> str:
    """Return the version of the installed SGLang."""
    from sglang import __version__

    return str(__version__)


def refuse(lacks: list[str], feature: str) -> None:
    """Raise `UnsupportedError` unless `lacks`, the missing APIs that `feature` needs, is empty."""
    refuse_if_lacking(lacks, feature, f"SGLang {installed()}", f"It is tested on SGLang {TESTED}")


def disabled_message(ability: hooks.OptionalAbility) -> str:
    """Return the log line for an optional ability that the installed SGLang cannot support."""
    return f"{ability.consequence}: SGLang {installed()} lacks {', '.join(ability.lacks)}"


def warnings(abilities: Iterable[hooks.OptionalAbility]) -> list[str]:
    """Return a line if the release is untested, and one for each ability that is turned off."""
    lines = [disabled_message(ability) for ability in abilities if not ability.fits]
    if not re.fullmatch(rf"{re.escape(TESTED)}(\.post\d+)?(\+.*)?", installed()):
        lines.insert(0, f"SGLang {installed()} is untested. The pool is tested on SGLang {TESTED}")
    return lines
