"""Starts an embedded node for an engine that finds no node running."""

import json
import logging
import os
import subprocess

from ascend_store.compat import module_command
from ascend_store.core.errors import StoreError
from ascend_store.ipc import socket_dir
from ascend_store.settings import Settings
from ascend_store.storage.tier_config import checked_drivers
from ascend_store.utils import host_memory

logger = logging.getLogger(__name__)

START_TIMEOUT_S = 10.0


def is_allowed(settings: Settings) -> bool:
    """Return whether an engine may start an embedded node. It may not if `autostart` is off, or if
    the socket directory belongs to a node that was started with `ascend-store serve`.
    """
    return settings.autostart and not (settings.dir / socket_dir.SERVED_MARK).exists()


def check(settings: Settings) -> None:
    """Validate a node's settings before the node is launched, and raise if they are bad. The node
    itself could report the error only in its own log.
    """
    socket_dir.prepare(settings.dir)
    host_memory.capacity(settings.memory)
    checked_drivers(settings)


def start(settings: Settings, num_local_ranks: int, timeout_s: float) -> bool:
    """Launch an embedded node, and return True. Return False if the engine is not allowed to start
    one, or if the launch fails, which is logged.

    The node may not be listening yet when this returns. If several engines launch a node at once,
    only one of those nodes keeps running.
    """
    if not is_allowed(settings):
        return False
    given = {"settings": settings.as_given(), "num_local_ranks": num_local_ranks}
    try:
        check(settings)
        with socket_dir.open_log(settings.dir) as log:
            subprocess.run(
                module_command("ascend_store.service.embedded_main"),
                input=json.dumps(given).encode(),  # Not in argv: a URL may hold a password.
                stdout=log,
                stderr=log,
                env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
                timeout=timeout_s,
                check=True,
            )
    except (OSError, StoreError, subprocess.SubprocessError) as error:
        logger.warning("cannot start a node in %s: %s", settings.dir, error)
        return False
    return True
