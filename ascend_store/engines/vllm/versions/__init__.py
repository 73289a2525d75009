"""Isolates the differences between vLLM's releases, and checks that the installed one fits.

The rest of the integration is written for the newest release, and calls `release()` wherever an
older release differs. `newest.py` has `VllmCompat`, and `v035.py` and `v023.py` subclass it.
`interface.py` lists every vLLM symbol that the integration uses.

To support a new vLLM release:

1. Add it to `scripts/build-vllm-cpu.sh` and the Makefile, and build it.
2. Call `check_installed()`, which names each symbol that is missing or has another signature. Also
   read the new source of each method in `../patches.py`, since the check cannot see a change of
   behaviour.
3. Update the integration and `VllmCompat` (including its `name`) for the new release. Move the
   behaviour that you replace into a subclass for the previous release, in a new file like
   `v035.py`. The older subclasses must inherit that behaviour too.
4. List the newly used symbols in a `SINCE_...` table in `interface.py`, and add that table to
   `VllmCompat.needs`. Add any new patch to `../patches.py`.
5. Make `release()` distinguish the two releases by a symbol that only one of them has, and update
   `_ADVICE`. For a new vllm-ascend, update `_TESTED_ASCEND`.
6. If vLLM hashes blocks differently, add a scheme to `core/block_hashing.py`, and set
   `hash_scheme`. If it has a new cache manager, add that to `../kv_layout/groups.py`. If a new
   option changes the bytes of the KV, add it to `../identity/namespace_fields.py`.
7. Run `tests/e2e/vllm` on the new release, and give the previous one a suite like
   `tests/e2e/vllm_035`. Update the tested versions in the README and the manual.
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
    """The symbols that the installed vLLM lacks, or has with another signature."""

    required: list[str]
    optional: dict[Ability, list[str]]
    """For each optional ability that this vLLM release should have, the vLLM symbols that it needs
    and that are missing.
    """


@functools.cache
def release() -> VllmCompat:
    """Return the `VllmCompat` for the installed vLLM.

    The release is recognised by its symbols, because forks and nightly builds have arbitrary
    version numbers.
    """
    if not missing([(interface.CACHE, "KVCacheGroupSpec")]):
        return Vllm023Compat()
    if not missing([(f"{interface.CACHE}:MambaSpec", "state_alignment")]):
        return Vllm035Compat()
    return VllmCompat()


def has(ability: Ability) -> bool:
    """Return whether the installed vLLM has every symbol that this optional ability needs."""
    return _lacks().optional.get(ability) == []


def installed_versions() -> str:
    """Return a text that names the installed version of vLLM, and also that of vllm-ascend if it is
    the active platform.
    """
    from vllm import __version__

    if ascend := _ascend_version():
        return f"vLLM {__version__} with vllm-ascend {ascend}"
    return f"vLLM {__version__}"


def check_installed() -> list[str]:
    """Return a warning if the release is untested, and one for each ability that is turned off.

    Raises `UnsupportedError` if a required symbol is missing or has another signature.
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
    descriptions = [f"a compatible signature for {name}" for name in unfit]
    refuse_if_lacking(descriptions, "the pool", installed_versions(), _ADVICE)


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
    """Return the version of vllm-ascend, or "" if it is not the active platform."""
    from vllm.platforms import current_platform

    is_ascend = type(current_platform).__module__.startswith("vllm_ascend.")
    return metadata.version("vllm-ascend") if is_ascend else ""
