"""Starting Memcache's client, of which a process has one."""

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
from ascend_store_memcache.config import FILE, Config

_DRIVER = Path("/dev/davinci_manager")
_FOLDER = f"ascend-store-memcache-{uuid.uuid4().hex}"
"""The library learns its file's name when it is imported, and keeps it. Ranks may be forks."""
_SIGACTION_BYTES = 256
"""More than the struct takes in any C library."""


def open_store(
    config: Config,
    values: Mapping[str, str],
    timeout_s: float,
    *,
    moves_data: bool = True,
    device: int = 0,
    in_engine: bool = False,
) -> Any:
    """A store that moves no data needs no driver, but crashes if memory is registered with it."""
    meta_service = config.meta_service
    try:  # the library would try for a minute, and give no reason
        socket.create_connection((meta_service.hostname, meta_service.port or 0), timeout_s).close()
    except OSError as error:
        raise StoreError(
            f"Memcache's MetaService at {meta_service.netloc} cannot be reached: {error}"
        ) from None
    with _as_file(values):
        from memcache_hybrid import DistributedObjectStore

        with _keeping_signals() if in_engine else nullcontext():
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
def _keeping_signals() -> Iterator[None]:
    """The library's own handlers end the process at once, before an engine could drain.

    Through C, since Python sets a handler only from its main thread.
    """
    sigaction = ctypes.CDLL(None).sigaction
    taken = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    actions = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in taken}
    for number, action in actions.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in actions.items():
            sigaction(number, action, None)


@contextmanager
def _as_file(values: Mapping[str, str]) -> Iterator[None]:
    """The library's `LocalConfig` will not do: it lacks many keys, those for disks among them."""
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
