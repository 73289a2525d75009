"""Runs a node: it claims its folders, serves, restores deleted files, and shuts down."""

import gc
import logging
import os
import resource
import signal
import socket
import time
from dataclasses import replace
from importlib.util import find_spec

from ascend_store.admin.server import access
from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.core.namespace import digest
from ascend_store.ipc import socket_dir
from ascend_store.node.server import NodeServer
from ascend_store.node.tiers.processes import NodeConfig
from ascend_store.rules import rule_file, state_folder
from ascend_store.service.node_assembly import assemble_node
from ascend_store.service.runtime_dirs import AdminFolder, EnginesFolder, SupersededError
from ascend_store.settings import Settings, default_dir, format_size
from ascend_store.storage.tier_config import checked_drivers
from ascend_store.utils import host_memory, logs

logger = logging.getLogger(__name__)

_CHECK_INTERVAL_S = 0.2


def run(settings: Settings, embedded: bool, num_local_ranks: int = 1) -> None:
    """Run a node until SIGTERM or SIGINT. An embedded node also exits after `idle_exit`.

    Raise `StoreError` if the node cannot start, or if another node takes over its folder. A further
    SIGINT during the shutdown skips the rest of the write-back.
    """
    logs.start(settings.log_format)
    admin_dir = socket_dir.for_admin(settings)
    settings = replace(settings, admin_dir=admin_dir, node_name=_node_name(settings))
    _check_fleet(settings.fleet)
    access.check(settings)
    state_folder.check(settings)
    drivers = checked_drivers(settings)
    admin_folder = AdminFolder(admin_dir)
    try:
        engines_folder = EnginesFolder(settings.dir, is_embedded=embedded)
        if embedded and not engines_folder.claim_if_free():
            return
        capacity = host_memory.capacity(settings.memory)
        if not embedded:
            engines_folder.take_over(settings.grace_period)
        admin_folder.claim()
        state = state_folder.claim(settings)
        listener = engines_folder.listen()
    except OSError as error:
        raise SettingsError(f"setting dir: cannot use {settings.dir}: {error.strerror}") from None
    earlier_rules = rule_file.load_left_behind(state_folder.left_behind(settings, state))
    settings = replace(settings, state_dir=state.path)
    _, max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))
    host_memory.put_first_for_oom_killer()

    config = NodeConfig(settings, drivers, num_local_ranks, state.node_id)
    server, admin = assemble_node(listener, capacity, embedded, config)
    admin.record_rules_in(state, earlier_rules)
    gc.freeze()  # Otherwise each full collection scans every module, and stalls lookups for 25 ms.
    signals = []

    def stop(number: int, _: object) -> None:
        signals.append(number)
        server.wake()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    logger.info("node %d serves %s in %s", os.getpid(), format_size(capacity), settings.dir)
    logger.info("the node's id and rules are stored in %s", state.path)
    next_check, superseded = 0.0, None
    while not signals:
        if time.monotonic() > next_check:
            next_check = time.monotonic() + _CHECK_INTERVAL_S
            if embedded and _should_exit_when_idle(server, engines_folder, settings.idle_exit):
                break
            try:
                admin.report_faults(_repair(server, engines_folder, admin_folder))
            except SupersededError as error:
                superseded = error
                break
        server.serve()
    engines_folder.remove_socket()
    server.close(should_abort=lambda: signal.SIGINT in signals[1:])
    if superseded:
        raise superseded
    logger.info("node %d ends", os.getpid())


def _should_exit_when_idle(
    server: NodeServer, engines_folder: EnginesFolder, idle_exit_s: float
) -> bool:
    """Return whether an embedded node should exit: it has been idle for over `idle_exit_s`, or it
    is idle and has lost the lock on the engines' folder, as when the folder is deleted. In the
    latter case no engine needs the folder, so the node exits rather than restore it.
    """
    idle_s = server.idle_s
    return idle_s > idle_exit_s or (idle_s > _CHECK_INTERVAL_S / 2 and engines_folder.is_lost)


def _repair(
    server: NodeServer, engines_folder: EnginesFolder, admin_folder: AdminFolder
) -> list[str]:
    """Recreate the node's runtime folders and socket, if something such as a cleaner of temporary
    files has deleted them. Return a message for each folder that could not be restored. Such a
    message makes the node's health probes fail.
    """

    def repair_engines_folder() -> None:
        if listener := engines_folder.repair():
            server.replace_listener(listener)

    faults = []
    for name, repair in (("engines'", repair_engines_folder), ("admin", admin_folder.repair)):
        try:
            repair()
        except SupersededError:
            raise
        except (OSError, StoreError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            faults.append(f"cannot restore the {name} folder: {cause}")
    return faults


def _check_fleet(url: str) -> None:
    """Raise `SettingsError` if the fleet's URL is invalid, or if the Redis client is missing."""
    if not url:
        return
    from ascend_store_redis.url import parse_url

    try:
        if parse_url(url).is_cluster:
            raise SettingsError("it must name a single Redis server, not a cluster")
        if not find_spec("redis"):
            raise SettingsError("it needs a library: pip install redis")
    except SettingsError as error:
        raise SettingsError(f"setting fleet: {error}") from None


def _node_name(settings: Settings) -> str:
    """Return the node's name. The default is stable, and differs between the nodes of one host."""
    suffix = "" if settings.dir == default_dir() else f"-{digest(str(settings.dir))[:6]}"
    return settings.node_name or socket.gethostname() + suffix
