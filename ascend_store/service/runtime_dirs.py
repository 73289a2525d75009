"""The locks and files that a node owns in the engines' folder and its admin folder.

By default both folders are among the temporary files, where a cleaner may delete any part of them.
The node therefore checks them while it runs, and restores whatever is missing.
"""

import logging
import os
import signal
import socket
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path

from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.ipc import socket_dir
from ascend_store.ipc.peer_trust import peer_pid
from ascend_store.pool_client import node_control
from ascend_store.utils import private_files

logger = logging.getLogger(__name__)

_PREDECESSOR_S = 2.0
"""How long a starting node waits for the lock on its admin folder, which a previous node that is
shutting down may still hold.
"""


class SupersededError(StoreError):
    """Another node has taken the engines' folder, so this node must exit."""


class EnginesFolder:
    """The folder that engines connect to (the setting `dir`), with the node's lock and socket.

    A served node also leaves a marker file there, which stops engines from starting an embedded
    node. An embedded node writes its log there.
    """

    def __init__(self, path: Path, *, is_embedded: bool) -> None:
        socket_dir.prepare(path)
        self._path, self._is_embedded = path, is_embedded
        # The lock is on the folder itself, which also keeps systemd's cleaner out of it.
        self._lock = private_files.Lock(path, is_folder=True)
        self._socket: os.stat_result | None = None
        self._original = path.stat()
        self._has_log = is_embedded and _is_same_file(path / socket_dir.LOG, os.fstat(2))

    @property
    def is_lost(self) -> bool:
        """Whether this node does not hold the folder's lock, as after the folder's deletion."""
        return not self._lock.is_held()

    def claim_if_free(self) -> bool:
        """Lock the folder for an embedded node. Return False if it belongs to another node."""
        return self._lock.acquire() and not (self._path / socket_dir.SERVED_MARK).exists()

    def take_over(self, grace_s: float) -> None:
        """Lock the folder for a served node, stopping any embedded node that has it.

        This waits up to `grace_s` for the previous node to write its pages to the lower tiers.
        Raise `StoreError` if another served node is running.
        """
        self._mark_as_served()
        deadline = time.monotonic() + grace_s + node_control.TIMEOUT_S
        while not self._lock.acquire():
            with suppress(node_control.NoNodeError):  # The node is starting or shutting down.
                status = node_control.status(self._path)
                if not status["embedded"]:
                    raise StoreError(f"node {status['pid']} is already running in {self._path}")
                logger.info("replacing the embedded node %d", node_control.stop(self._path))
            if time.monotonic() > deadline:
                raise StoreError(f"another process has locked {self._path}")
            time.sleep(0.02)

    def listen(self) -> socket.socket:
        """Replace the engines' socket with a new one, and return its listener."""
        path = self._path / socket_dir.SOCKET
        path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            with socket_dir.socket_address(self._path) as address:
                listener.bind(address)
            path.chmod(0o660)
            listener.listen(1024)
            self._socket = path.lstat()
        except OSError:
            listener.close()
            raise
        return listener

    def repair(self) -> socket.socket | None:
        """Recreate any of the engines' folder, its lock, log, marker file and socket that has been
        deleted. Return the new listening socket if the socket was recreated, and otherwise None.
        """
        if self.is_lost:
            self._claim_again()
        if self._has_log and not _is_same_file(self._path / socket_dir.LOG, os.fstat(2)):
            with socket_dir.open_log(self._path) as log:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log.fileno(), stream.fileno())
        if not self._is_embedded:
            self._mark_as_served()
        if self._has_socket():
            return None
        listener = self.listen()
        logger.warning(
            "%s was deleted, and the node has recreated it", self._path / socket_dir.SOCKET
        )
        return listener

    def remove_socket(self) -> None:
        """Delete the socket, unless another node has replaced it."""
        with suppress(OSError):
            if self._has_socket():
                (self._path / socket_dir.SOCKET).unlink()

    def _has_socket(self) -> bool:
        return self._socket is not None and _is_same_file(
            self._path / socket_dir.SOCKET, self._socket
        )

    def _mark_as_served(self) -> None:
        if not os.path.lexists(mark := self._path / socket_dir.SERVED_MARK):
            with suppress(FileExistsError):
                mark.touch(exist_ok=False)

    def _claim_again(self) -> None:
        """Recreate and lock a deleted folder. Raise `SupersededError` if another node has it."""
        self._socket = None
        was_missing = not self._path.exists()
        socket_dir.prepare(self._path)
        owner = self._path.stat().st_uid
        if owner not in (0, os.geteuid(), self._original.st_uid):
            raise StoreError(f"{self._path} was deleted, and user {owner} has taken its name")
        if was_missing:  # The operator may have opened it to the engines' group.
            with suppress(PermissionError):
                os.chown(self._path, -1, self._original.st_gid)
            self._path.chmod(stat.S_IMODE(self._original.st_mode))
        if self._is_embedded:
            if not self.claim_if_free():
                raise SupersededError(f"{self._path} was deleted, and now has another node")
            return
        self._mark_as_served()
        if not self._lock.acquire():
            self._dismiss_embedded_node()
            raise StoreError(f"{self._path} was deleted, and another process has locked it")

    def _dismiss_embedded_node(self) -> None:
        """Stop an embedded node that has taken this served node's folder. That can happen after the
        folder's marker file is deleted, because only that file stops engines from starting a node.

        Raise `SupersededError` if the other node is a served node too.
        """
        with suppress(node_control.NoNodeError):
            status = node_control.status(self._path, timeout_s=0.2)
            if not status["embedded"]:
                raise SupersededError(f"{self._path} was deleted, and now has another node")
            with socket_dir.connect(self._path) as connection:
                if pid := peer_pid(connection):
                    os.kill(pid, signal.SIGTERM)


class AdminFolder:
    """The folder of the admin socket. The admin process creates and restores the socket itself."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = private_files.Lock(path, is_folder=True)

    def claim(self) -> None:
        """Lock the admin folder for this node. Wait briefly if another node has the lock, since it
        may be shutting down, and raise `SettingsError` if it does not let go.
        """
        deadline = time.monotonic() + _PREDECESSOR_S
        while not self._acquire():
            if time.monotonic() > deadline:
                raise SettingsError(f"setting admin_dir: another node is using {self._path}")
            time.sleep(0.02)

    def repair(self) -> None:
        """Recreate and lock the folder if it has been deleted."""
        if not self._lock.is_held() and not self._acquire():
            raise StoreError(f"{self._path} was deleted, and another node has taken it")

    def _acquire(self) -> bool:
        socket_dir.prepare_admin(self._path)
        try:
            return self._lock.acquire()
        except OSError as error:
            raise SettingsError(f"setting admin_dir: {self._path}: {error.strerror}") from None


def _is_same_file(path: Path, known: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.lstat(), known)
    except (FileNotFoundError, NotADirectoryError):
        return False
