"""The folder in which engines and a node find each other."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ascend_store.core.errors import SettingsError
from ascend_store.core.namespace import digest
from ascend_store.ipc import peer_trust
from ascend_store.settings import Settings, default_dir
from ascend_store.utils import private_files

SOCKET = "node.sock"
LOG = "node.log"
SERVED_MARK = "served"
"""The name of a marker file that `ascend-store serve` leaves in the socket directory. While it
exists, engines do not start an embedded node there.
"""


def prepare(folder: Path) -> None:
    """Create the folder if need be. Raise `SettingsError` if it cannot be used."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"setting dir: cannot create {folder}: {error.strerror}") from None
    _check_private(folder)


def identity(folder: Path) -> str:
    """Return a string that identifies the socket directory `folder`, so that two processes can tell
    whether they reach the same node.

    The string is made of the host's boot id and the folder's device and inode, so it does not
    depend on the path under which a container has mounted the folder. If the folder cannot be used,
    its path replaces the device and inode.
    """
    host = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with suppress(SettingsError):
        prepare(folder)
        stat = folder.stat()
        return f"{host} {stat.st_dev} {stat.st_ino}"
    return f"{host} {folder}"


def for_admin(settings: Settings) -> Path:
    """Create and return the folder for the node's admin socket. It is separate from the socket
    directory that engines mount, so that engines cannot reach the admin API through that mount.
    """
    folder = settings.admin_dir or _admin_root() / digest(str(settings.dir.resolve()))[:16]
    prepare_admin(folder)
    return folder


def prepare_admin(folder: Path) -> None:
    """Create the folder for a node's admin socket, or raise `SettingsError`. If the folder is in
    the default location, its parent must belong to this user, and is made private.
    """
    try:
        if folder.is_relative_to(root := _admin_root()):
            private_files.make_private(root)
        private_files.make_folders(folder)
    except OSError as error:
        where = error.filename or folder
        raise SettingsError(f"setting admin_dir: cannot use {where}: {error.strerror}") from None


def open_log(folder: Path) -> BinaryIO:
    """Open an embedded node's log for appending. A symbolic link is refused."""
    return open(
        folder / LOG, "ab", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, 0o644)
    )


def _admin_root() -> Path:
    return Path(f"{default_dir()}-admin")


def _check_private(folder: Path) -> None:
    """Raise `SettingsError` if `folder` is the default socket directory and is not private to this
    user.

    The check is needed because another user could create the default folder first and listen there,
    and would then be sent this user's KV cache.
    """
    if folder == default_dir():
        stat = folder.lstat()
        if stat.st_uid != os.getuid() or stat.st_mode & 0o077:
            raise SettingsError(
                f"setting dir: the default, {folder}, is not private to this user; "
                "remove it, or set ASCEND_STORE_DIR"
            )


@contextmanager
def socket_address(folder: Path) -> Iterator[str]:
    """Yield a short path to the folder's socket, since a socket's path is limited to 107 bytes."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)


def connect(folder: Path) -> socket.socket:
    """Connect to the node without blocking, even if the node is stopped.

    Raise `OSError` if that fails or the listener is not trusted.
    """
    _check_private(folder)
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with socket_address(folder) as address:
            sock.connect(address)
        peer_trust.check_listener(sock, folder)
    except OSError:
        sock.close()
        raise
    return sock
