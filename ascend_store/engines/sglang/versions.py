"""Checks whether the installed SGLang is one that the adapter can work with."""

import re
from collections.abc import Iterable

from ascend_store.engines.installed import missing, refuse_if_lacking, unfit_overrides
from ascend_store.engines.sglang import hooks

TESTED = "1.0.1"


def installed() -> str:
    from sglang import __version__

    return str(__version__)


def refuse(lacks: list[str], user: str) -> None:
    """Raise `UnsupportedError` if SGLang lacks anything that `user` cannot do without."""
    refuse_if_lacking(lacks, user, f"SGLang {installed()}", f"It is tested on SGLang {TESTED}")


def why_off(ability: hooks.OptionalAbility) -> str:
    """Return the line for the log that tells of an ability that does not fit."""
    return f"{ability.consequence}: SGLang {installed()} lacks {', '.join(ability.lacks)}"


def warnings(abilities: Iterable[hooks.OptionalAbility]) -> list[str]:
    """Return a line if the release is untested, and one for each ability that is turned off."""
    lines = [why_off(ability) for ability in abilities if not ability.fits]
    if not re.fullmatch(rf"{re.escape(TESTED)}(\.post\d+)?(\+.*)?", installed()):
        lines.insert(0, f"SGLang {installed()} is untested. The pool is tested on SGLang {TESTED}")
    return lines


def storage_class() -> type:
    """Return the storage backend, or raise `UnsupportedError` if this SGLang does not fit it."""
    # The names are checked first, or an unfit SGLang would show as an ImportError.
    refuse(missing(hooks.STORAGE, hooks.PACKAGE), "the pool")
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

    from ascend_store.engines.sglang.storage import AscendPoolStorage

    refuse(
        unfit_overrides(
            AscendPoolStorage,
            HiCacheStorage,
        ),
        "the pool",
    )
    return AscendPoolStorage
