"""All that differs between vLLM's versions. The adapter's other files are written for the newest.

To drop 0.23, delete the files named for it, and their mentions here.
"""

import functools
import re

from ascend_store.engines.installed import missing, refuse_if_lacking
from ascend_store.engines.vllm.versions.interface import ALWAYS_NEEDED
from ascend_store.engines.vllm.versions.newest import Release
from ascend_store.engines.vllm.versions.v023 import Release023

_TESTED = "0.23 and 0.35"


@functools.cache
def release() -> Release:
    """By the installed vLLM's interface, since forks and nightlies number themselves freely."""
    try:
        from vllm.v1 import kv_cache_interface
    except ImportError:
        return Release()
    return Release023() if hasattr(kv_cache_interface, "KVCacheGroupSpec") else Release()


def check_installed() -> list[str]:
    """A warning if the version is untested. Raises if its interface does not fit."""
    from vllm import __version__

    advice = f"The pool is tested on vLLM {_TESTED}"
    lacks = missing((*ALWAYS_NEEDED, *release().needs))
    refuse_if_lacking(lacks, "the pool", f"vLLM {__version__}", advice)
    if re.fullmatch(rf"{release().name}\.\d+(\.post\d+)?(\+.*)?", __version__):
        return []
    return [f"vLLM {__version__} is untested, and is treated as {release().name}. {advice}"]
