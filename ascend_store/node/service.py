"""A node's life: claim the folder, serve, and leave nothing behind."""

import fcntl
import gc
import logging
import os
import resource
import signal
import socket
import time
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ascend_store import host, logs
from ascend_store.admin import access
from ascend_store.backend.tiers import checked_drivers
from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.core.namespace import digest
from ascend_store.node.lower.family import Plan
from ascend_store.node.server import Server
from ascend_store.pool import control, folder
from ascend_store.settings import Settings, default_dir, format_size

logger = logging.getLogger(__name__)


def run(settings: Settings, embedded: bool, num_local_ranks: int = 1) -> None:
    """Serve until a signal comes or, if embedded, until nobody has needed the node for long."""
    logs.start(settings.log_format)
    settings = replace(settings, admin_dir=folder.for_admin(settings), node_name=_name(settings))
    _check_fleet(settings.fleet)
    access.check(settings)
    plan = Plan(settings, checked_drivers(settings), num_local_ranks)
    folder.prepare(settings.dir)
    # The lock is on the folder itself, which also keeps cleaners of /tmp out of it.
    lock = os.open(settings.dir, os.O_RDONLY | os.O_DIRECTORY)
    if embedded and (not _claim(lock) or (settings.dir / folder.SERVED_MARK).exists()):
        return
    capacity = host.capacity(settings.memory)
    try:
        if not embedded:
            _take_over(settings.dir, lock, settings.grace_period)
        _claim_admin_dir(settings)
        listener = _listen(settings.dir)
    except OSError as error:
        raise SettingsError(f"setting dir: cannot use {settings.dir}: {error.strerror}") from None
    _, max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))

    server = Server(listener, capacity, embedded, plan)
    gc.freeze()  # or each full collection would look at every module, and hold lookups for 25 ms
    signals = []

    def stop(number: int, _: object) -> None:
        signals.append(number)
        server.wake()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    logger.info("node %d serves %s in %s", os.getpid(), format_size(capacity), settings.dir)
    next_check = 0.0
    while not signals:
        if time.monotonic() > next_check:
            next_check = time.monotonic() + 0.2
            if embedded and server.idle_s > settings.idle_exit:
                break
            if not os.fstat(lock).st_nlink:
                raise StoreError(f"{settings.dir} was removed, so no engine can find this node")
        server.serve()
    (settings.dir / folder.SOCKET).unlink(missing_ok=True)
    server.close(give_up=lambda: signal.SIGINT in signals[1:])
    logger.info("node %d ends", os.getpid())


def _check_fleet(url: str) -> None:
    if not url:
        return
    from ascend_store_redis.url import parse_url

    try:
        if parse_url(url).is_cluster:
            raise SettingsError("give one server, and not a cluster")
        if not find_spec("redis"):
            raise SettingsError("it needs a library: pip install redis")
    except SettingsError as error:
        raise SettingsError(f"setting fleet: {error}") from None


def _name(settings: Settings) -> str:
    """The same after a restart, and another for each of a host's nodes."""
    place = "" if settings.dir == default_dir() else f"-{digest(str(settings.dir))[:6]}"
    return settings.node_name or socket.gethostname() + place


def _claim(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _claim_admin_dir(settings: Settings) -> None:
    """For as long as this process lives. One that is just ending is waited for."""
    assert settings.admin_dir is not None
    try:
        lock = os.open(settings.admin_dir, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise SettingsError(f"setting admin_dir: {settings.admin_dir}: {error.strerror}") from None
    deadline = time.monotonic() + 2
    while not _claim(lock):
        if time.monotonic() > deadline:
            raise SettingsError(f"setting admin_dir: another node is using {settings.admin_dir}")
        time.sleep(0.02)


def _take_over(directory: Path, lock: int, grace_s: float) -> None:
    """An embedded node gives way, and one that is writing out its pages is waited for."""
    (directory / folder.SERVED_MARK).touch()
    deadline = time.monotonic() + grace_s + control.TIMEOUT_S
    while not _claim(lock):
        with suppress(control.NoNodeError):  # it is just starting, or just ending
            status = control.status(directory)
            if not status["embedded"]:
                raise StoreError(f"node {status['pid']} is already running in {directory}")
            logger.info("replacing the embedded node %d", control.stop(directory))
        if time.monotonic() > deadline:
            raise StoreError(f"another process has locked {directory}")
        time.sleep(0.02)


def _listen(directory: Path) -> socket.socket:
    (directory / folder.SOCKET).unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with folder.socket_address(directory) as address:
        listener.bind(address)
    (directory / folder.SOCKET).chmod(0o660)
    listener.listen(1024)
    return listener
