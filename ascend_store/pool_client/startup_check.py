"""An engine's start-up check that its node's lower tiers are ready and match its settings."""

import logging
import time
from contextlib import closing, suppress
from typing import Any

from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.core.pages import Tier
from ascend_store.core.reasons import PoolError
from ascend_store.pool_client.connection import Connection
from ascend_store.protocol import wire
from ascend_store.settings import Settings, format_size
from ascend_store.storage.tier_config import bytes_to_lend, driver_of

logger = logging.getLogger(__name__)

_TIERS = (Tier.DISK, Tier.BACKEND)
_REPLY_TIMEOUT_S = 2.0
_NODE_STARTUP_S = 5.0
"""A starting engine waits for the node's lower tiers to connect only if the node has run for less
than this long.

A backend that never answers therefore does not delay the engines that start later.
"""


def check_node(settings: Settings, num_local_ranks: int) -> None:
    """Wait for the node's lower tiers to connect, because the engine's first lookups would
    otherwise miss. Then warn about settings that differ between this engine and the node.

    Do nothing if the node cannot be reached.
    """
    with (
        suppress(OSError, StoreError, PoolError),  # The lookup client logs the reason.
        closing(Connection(settings.dir, _REPLY_TIMEOUT_S)) as connection,
    ):
        while isinstance(state := connection.call(wire.StatusRequest()), wire.StatusReply):
            status = state.status
            states = [status[str(tier)]["state"] for tier in _TIERS if str(tier) in status]
            if "connecting" not in states or status["uptime_s"] >= _NODE_STARTUP_S:
                _compare_settings(settings, num_local_ranks, status)
                return
            time.sleep(0.02)


def warn_of_no_effect(settings: Settings, setting: str, started: str) -> None:
    """Warn that a setting has no effect, because the node was already running. `started` completes
    the phrase "the node was started ...", for example "without one".
    """
    logger.warning(
        "the setting %s has no effect: the node in %s was started %s. "
        "To change that, stop it with `ascend-store stop`",
        setting,
        settings.dir,
        started,
    )


def _compare_settings(settings: Settings, num_local_ranks: int, status: dict[str, Any]) -> None:
    for tier in _TIERS:
        driver = None
        with suppress(SettingsError):  # Only the node needs the library and its files.
            driver = driver_of(tier, settings)
        if driver is None or str(tier) not in status:
            continue
        if driver.label != (node_label := status[str(tier)]["name"]):
            warn_of_no_effect(settings, f"{tier} ({driver.label})", f"with {node_label}")
        elif wanted := bytes_to_lend(driver, settings, num_local_ranks):
            node_bytes = status.get("to_lend_bytes", 0)
            if node_bytes >= wanted and status["uptime_s"] < 2 * _NODE_STARTUP_S:
                continue  # One of this engine's ranks has just started the node.
            logger.warning(
                "this engine would contribute %s to the backend, but cannot add to the %s that "
                "the running node in %s contributes. To contribute more, stop the node with "
                "`ascend-store stop`, and set backend_memory to the host's total",
                format_size(wanted),
                format_size(node_bytes),
                settings.dir,
            )
