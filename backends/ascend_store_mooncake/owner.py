"""The process that lends a host's memory to the store."""

import fcntl
import itertools
import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from ascend_store.core.errors import SettingsError
from ascend_store_mooncake import library
from ascend_store_mooncake.config import Config

TIMEOUT_S = 30.0


def lend(config: Config, size_bytes: int) -> NoReturn:
    """The library mounts the segment again by itself when its master has restarted."""
    options: dict[str, object] = {}
    if config.enable_ssd_offload:
        options |= {"enable_ssd_offload": True, "ssd_offload_path": _claim(config.ssd_offload_path)}
    if config.enable_client_http_server:
        options |= {"enable_client_http_server": True, "client_http_port": config.client_http_port}
    # Dying without an unmount would leave this segment's keys as false hits for 10 s.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    host = library.own_address(config, TIMEOUT_S)
    with closing(library.open_store(config, host, size_bytes, **options)):
        while True:
            time.sleep(0.2)  # a signal that lands on a library's thread does not end a sleep


def _claim(parent: str) -> str:
    """Owners that share a folder overwrite each other's files. The lock ends with the process."""
    for number in itertools.count():
        folder = Path(parent, f"owner_{number}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(f"{folder}.lock", os.O_CREAT | os.O_WRONLY, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(lock)
        except OSError as error:
            raise SettingsError(f"cannot use ssd_offload_path {parent}: {error.strerror}") from None
    return str(folder)
