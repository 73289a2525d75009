"""All that differs between vLLM's releases, and the check that the installed one fits.

The other files are written for the newest release. `interface.py` lists what they rely
on, and each older release has a subclass of `VllmCompat` that fills in what it lacks.
"""

import functools
import re
from importlib import metadata
from typing import NamedTuple

from ascend_store.engines.installed import missing, refuse_if_lacking, unfit_overrides
from ascend_store.engines.vllm.versions import interface
from ascend_store.engines.vllm.versions.interface import Ability
from ascend_store.engines.vllm.versions.newest import VllmCompat
from ascend_store.engines.vllm.versions.v023 import Vllm023Compat
from ascend_store.engines.vllm.versions.v035 import Vllm035Compat

__all__ = ["Ability", "check_hooks", "check_installed", "has", "installed_versions", "release"]

_TESTED_ASCEND = ("0.35.0rc1", "0.23.0")
_ADVICE = (
    "The pool is tested on vLLM 0.36, 0.35 and 0.23, "
    f"and on vllm-ascend {' and '.join(_TESTED_ASCEND)}"
)


class _Lacks(NamedTuple):
    required: list[str]
    optional: dict[Ability, list[str]]
    """For each ability that the release should have."""


@functools.cache
def release() -> VllmCompat:
    """By the installed vLLM's interface, since forks and nightlies number themselves freely."""
    if not missing([(interface.CACHE, "KVCacheGroupSpec")]):
        return Vllm023Compat()
    if not missing([(f"{interface.CACHE}:MambaSpec", "state_alignment")]):
        return Vllm035Compat()
    return VllmCompat()


def has(ability: Ability) -> bool:
    """Whether the installed vLLM has all that this optional ability needs."""
    return _lacks().optional.get(ability) == []


def installed_versions() -> str:
    """Return the release of vLLM, and that of vllm-ascend where it is the platform."""
    from vllm import __version__

    if ascend := _ascend_version():
        return f"vLLM {__version__} with vllm-ascend {ascend}"
    return f"vLLM {__version__}"


def check_installed() -> list[str]:
    """Return a line if the release is untested, and one for each ability that is turned off.

    Raises if something that the connector cannot do without is missing, or has another signature.
    """
    from vllm import __version__

    lacks, notes = _lacks(), []
    refuse_if_lacking(lacks.required, "the pool", installed_versions(), _ADVICE)
    is_tested = re.fullmatch(rf"{release().name}\.\d+(\.post\d+)?(\+.*)?", __version__)
    if not is_tested or _ascend_version() not in ("", *_TESTED_ASCEND):
        notes.append(
            f"{installed_versions()} is untested, and is treated as {release().name}. {_ADVICE}"
        )
    for ability, names in lacks.optional.items():
        if names:
            notes.append(f"{ability.value}, since {installed_versions()} lacks {', '.join(names)}")
    return notes


@functools.cache
def check_hooks(connector: type) -> None:
    """Raise if vLLM would call a method that the connector lacks, or that takes other arguments."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    unfit = unfit_overrides(connector, KVConnectorBase_V1)
    known = [f"the form that the pool knows of {name}" for name in unfit]
    refuse_if_lacking(known, "the pool", installed_versions(), _ADVICE)


@functools.cache
def _lacks() -> _Lacks:
    on_ascend = interface.ON_ASCEND if _ascend_version() else ()
    return _Lacks(
        missing((*interface.REQUIRED, *release().needs, *on_ascend)),
        {
            ability: missing((*interface.OPTIONAL.get(ability, ()), *needs))
            for ability, needs in release().optional.items()
        },
    )


def _ascend_version() -> str:
    from vllm.platforms import current_platform

    is_ascend = type(current_platform).__module__.startswith("vllm_ascend.")
    return metadata.version("vllm-ascend") if is_ascend else ""
