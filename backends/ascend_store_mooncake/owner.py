"""A segment owner: the process that contributes a host's memory to the store."""

import fcntl
import itertools
import os
import signal
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from ascend_store.core.errors import SettingsError, StoreError
from ascend_store_mooncake import library
from ascend_store_mooncake.config import MooncakeConfig

TIMEOUT_S = 30.0


def options(config: MooncakeConfig) -> dict[str, Any]:
    """Return the extra `setup` options of a client that contributes a segment."""
    options: dict[str, Any] = {}
    if config.enable_ssd_offload:
        options |= {
            "enable_ssd_offload": True,
            "ssd_offload_path": _claim_folder(config.ssd_offload_path),
        }
    if config.enable_client_http_server:
        options |= {"enable_client_http_server": True, "client_http_port": config.client_http_port}
    return options


def join(config: MooncakeConfig) -> Any:
    """Connect to Mooncake Store, and return a client that does not contribute memory yet. `lend`
    mounts its segment.
    """
    return library.open_store(config, library.own_address(config, TIMEOUT_S), **options(config))


def lend(
    store: Any, config: MooncakeConfig, size_bytes: int, on_lent: Callable[[int], None]
) -> NoReturn:
    """Mount a segment, call `on_lent`, and serve until SIGTERM. Then unmount it and exit.

    If the master restarts, the library mounts the segment again by itself.
    """
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    mounted = store.allocate_and_mount_segment(size_bytes, config.protocol)
    if mounted["ret"]:
        raise StoreError(f"Mooncake cannot mount {size_bytes} bytes: error {mounted['ret']}")
    on_lent(size_bytes)
    while not signals:
        time.sleep(0.2)
    # Without this, the segment's keys are false hits for 10 s.
    store.unmount_and_free_segment(mounted["segment_ids"])
    if config.enable_ssd_offload:
        store.unmount_local_disk_segment()
    os._exit(0)  # with etcd, the library's own clean-up would take 30 s


@cache
def _claim_folder(parent: str) -> str:
    """Return a subfolder of `parent` that no other owner uses, and lock it until the process ends.

    Owners that shared a folder would overwrite each other's files.
    """
    for number in itertools.count():
        folder = Path(parent, f"owner_{number}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)  # the library's files, which hold pages, are readable by everyone
            lock = os.open(f"{folder}.lock", os.O_CREAT | os.O_WRONLY, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(lock)
        except OSError as error:
            raise SettingsError(f"cannot use ssd_offload_path {parent}: {error.strerror}") from None
    return str(folder)
