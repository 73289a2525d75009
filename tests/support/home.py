"""Keeps the files that the product writes in tests and benchmarks out of the real home folder."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

_REAL_CACHE_VARIABLE = "TESTS_REAL_CACHE_HOME"
_OTHER_PROGRAMS_CACHES = {
    "HF_HOME": "huggingface",
    "PIP_CACHE_DIR": "pip",
    "UV_CACHE_DIR": "uv",
    "VLLM_CACHE_ROOT": "vllm",
}


def real_cache():
    """Return the user's own cache folder, for downloads that are worth keeping."""
    given = os.environ.get(_REAL_CACHE_VARIABLE) or os.environ.get("XDG_CACHE_HOME")
    return Path(given or Path.home() / ".cache")


def use_temporary_folders():
    """Give this process and its children their own folders for nodes' state and weight digests."""
    if _REAL_CACHE_VARIABLE in os.environ:
        return
    cache, home, pid = real_cache(), tempfile.mkdtemp(prefix="ascend-store-tests-"), os.getpid()
    for variable, name in _OTHER_PROGRAMS_CACHES.items():
        os.environ.setdefault(variable, str(cache / name))
    os.environ[_REAL_CACHE_VARIABLE] = str(cache)
    os.environ |= {"XDG_STATE_HOME": f"{home}/state", "XDG_CACHE_HOME": f"{home}/cache"}

    @atexit.register
    def remove():
        if os.getpid() == pid:
            shutil.rmtree(home, ignore_errors=True)
