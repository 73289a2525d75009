"""Starts Memcache's client. A process can have only one."""

import ctypes
import os
import shutil
import signal
import socket
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ascend_store.core.errors import StoreError
from ascend_store_memcache.config import FILE, MemcacheConfig

_DRIVER = Path("/dev/davinci_manager")
_FOLDER = f"ascend-store-memcache-{uuid.uuid4().hex}"
"""The start of the name of the temporary folder that holds Memcache's configuration file. The
process id completes the name.

The prefix is a constant, because the library reads the file's path only once, at import. The
process id is added, because ranks may be forks of one process and each needs its own path.
"""
_SIGACTION_BYTES = 256
"""An upper bound on the size of `struct sigaction` in any C library."""


def open_store(
    config: MemcacheConfig,
    values: Mapping[str, str],
    timeout_s: float,
    *,
    moves_data: bool = True,
    device: int = 0,
    in_engine: bool = False,
) -> Any:
    """Start and return Memcache's client, with `values` as its configuration keys. Raise
    `StoreError` if it does not start.

    If `moves_data` is False, the client needs no Ascend driver, but registering memory with it
    causes a crash.
    """
    meta_service = config.meta_service
    try:  # the library would retry for a minute, and report no cause
        socket.create_connection((meta_service.hostname, meta_service.port or 0), timeout_s).close()
    except OSError as error:
        raise StoreError(
            f"Memcache's MetaService at {meta_service.netloc} cannot be reached: {error}"
        ) from None
    with _config_file(values):
        from memcache_hybrid import DistributedObjectStore

        with _preserve_signal_handlers() if in_engine else nullcontext():
            store = DistributedObjectStore()
        code = store.init(device, init_bm=moves_data)
    if code and config.unknown_keys:
        raise StoreError(
            f"Memcache's client did not start (code {code}); its own log says why. It refuses a key"
            f" that its release lacks, and these are not in 1.3.0: {', '.join(config.unknown_keys)}"
        )
    if code and moves_data and not _DRIVER.exists():
        raise StoreError(
            "Memcache needs an Ascend driver even for host memory, and there is none here"
            f" (no {_DRIVER}); run it where it sees an NPU, or choose another backend"
        )
    if code:
        raise StoreError(f"Memcache's client did not start (code {code}); its own log says why")
    return store


@contextmanager
def _preserve_signal_handlers() -> Iterator[None]:
    """Restore the signal handlers that the library replaces.

    The library's handlers exit at once, before an engine could drain. This uses C's `sigaction`,
    since Python can set a handler only from its main thread.
    """
    sigaction = ctypes.CDLL(None).sigaction
    signals = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    actions = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in signals}
    for number, action in actions.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in actions.items():
            sigaction(number, action, None)


@contextmanager
def _config_file(values: Mapping[str, str]) -> Iterator[None]:
    """Write the keys to a temporary file, and point the library at it.

    The library's `LocalConfig` class is no alternative: it lacks many keys, such as those for
    disks.
    """
    folder, before = Path(tempfile.gettempdir(), f"{_FOLDER}-{os.getpid()}"), os.environ.get(FILE)
    folder.mkdir(mode=0o700)
    try:
        path = folder / "mmc-local.conf"
        path.write_text("".join(f"{key} = {value}\n" for key, value in values.items()), "utf-8")
        os.environ[FILE] = str(path)
        yield
    finally:
        shutil.rmtree(folder)
        os.environ.pop(FILE, None)
        if before is not None:
            os.environ[FILE] = before
