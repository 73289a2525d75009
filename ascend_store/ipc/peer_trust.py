"""Decides whether the process that listens on a unix socket may be trusted as this user's node.

An engine sends its KV cache to whatever listens on the node's socket, and serves requests from the
pages that come back. The kernel reports the listener's user, who is trusted if:

- it is this process's own user, or root; or
- the socket's path is not world-writable, so the listener was granted access on purpose; or
- it runs under one of this process's groups, which is how a node is shared with other users.

The second test needs no user ids, so it also works where a user namespace hides them.
"""

import errno
import os
import socket
import stat
import struct
from pathlib import Path
from typing import NamedTuple

from ascend_store.utils import mounts

_CREDENTIALS = struct.Struct("iII")
_SYSTEM_GROUPS = range(1, 1000)
"""The ids of system groups, such as `users` and `video`. Unrelated users belong to them, so sharing
one with the process that listens on a node's socket is no reason to trust that process. The
exception is a socket directory that is a mount point, as in a Pod with a sidecar.
"""
_NOBODY = 65534
"""The id that the kernel reports for a user or group that this user namespace does not map."""
_MAX_LINKS = 40


class Peer(NamedTuple):
    pid: int
    """The peer's process id, or 0 if that process is not visible from this container."""
    uid: int
    gid: int


class UntrustedListenerError(PermissionError):
    """The process that listens on a node's socket is not trusted, because any user of this host
    could have put the socket there.
    """

    def __str__(self) -> str:
        return str(self.strerror)


def peer_of(sock: socket.socket) -> Peer:
    """Return the credentials of the process at the other end of a connected socket."""
    packed = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return Peer(*_CREDENTIALS.unpack(packed))


def peer_pid(sock: socket.socket) -> int:
    """Return the peer's process id, or 0 if it is not visible from this container."""
    return peer_of(sock).pid


def check_listener(sock: socket.socket, folder: Path) -> None:
    """Raise `UntrustedListenerError` unless the process at the other end of `sock`, whose socket
    file is in `folder`, may be trusted as this user's node. Call this after connecting and before
    sending anything. The module's docstring says who is trusted.
    """
    peer = peer_of(sock)
    if is_own_user_or_root(peer.uid) or _is_own_group(peer.gid, folder):
        return
    if place := _world_writable_folder(folder, peer.uid):
        raise UntrustedListenerError(
            errno.EPERM,
            f"user {peer.uid} listens there, and is not trusted, since any user can write to "
            f"{place}. If that is your node, run as its user, or give it a folder that others "
            "cannot write to or replace",
        )


def check_grpc_target(target: str, node_uid: int | None = None) -> None:
    """Raise `UntrustedListenerError` unless the process that listens at a gRPC `unix:` target is
    trusted. This opens a connection of its own, since gRPC does not expose its peer's user.

    If nothing listens yet, the path must be one where no other user could start listening.
    `node_uid` is the user of the trusted node that has named this target, if one has.
    """
    if not target.startswith("unix:"):
        return
    path = Path(target.removeprefix("unix:").removeprefix("//")).absolute()
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as sock:
        if sock.connect_ex(str(path)) == 0:
            if (uid := peer_of(sock).uid) != node_uid or _may_be_anyone(uid):
                check_listener(sock, path.parent)
        elif place := _world_writable_folder(path.parent, listener=None):
            raise UntrustedListenerError(
                errno.EPERM, f"no node listens there, and any user could, through {place}"
            )


def is_own_user_or_root(uid: int) -> bool:
    return uid == 0 or (uid == os.geteuid() and not _may_be_anyone(uid))


def _is_own_group(gid: int, folder: Path) -> bool:
    if gid not in (os.getegid(), *os.getgroups()) or _may_be_anyone(gid):
        return False
    if gid in _SYSTEM_GROUPS or gid == _NOBODY:
        # A container was given its groups and its volumes together, as a Pod with a sidecar is.
        return folder.resolve() in mounts.mount_points()
    return True


def _may_be_anyone(number: int) -> bool:
    """Return whether a uid or gid is the placeholder (65534) that the kernel reports for every id
    that this user namespace does not map, so that it identifies nobody in particular.
    """
    all_ids = ["0", "0", "4294967295"]
    return number == _NOBODY and Path("/proc/self/uid_map").read_text().split() != all_ids


def _world_writable_folder(folder: Path, listener: int | None) -> Path | None:
    """Return a world-writable folder on the path to `folder` through which any user could have
    planted a socket in `folder`, or None if there is no such folder. `folder` itself does not count
    if it belongs to the user `listener`.

    Symbolic links are followed one at a time, because another user's link may lead to a folder that
    is private to that user and so looks safe.
    """
    mount_points = mounts.mount_points()
    here, remaining, num_links = Path("/"), list(reversed(folder.absolute().parts[1:])), 0
    while remaining:
        if (name := remaining.pop()) == "..":
            here = here.parent
            continue
        mode = here.stat().st_mode
        try:
            entry = (here / name).lstat()
        except (FileNotFoundError, NotADirectoryError):
            return here if mode & stat.S_IWOTH else None
        # Nobody can rename a mount point, or another user's entry in a sticky folder.
        is_fixed = here / name in mount_points or (
            mode & stat.S_ISVTX and is_own_user_or_root(entry.st_uid)
        )
        if mode & stat.S_IWOTH and not is_fixed:
            return here
        if not stat.S_ISLNK(entry.st_mode):
            here /= name
            continue
        if (num_links := num_links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        target = here / (here / name).readlink()
        here = Path("/")
        remaining += reversed(target.parts[1:])
    found = here.stat()
    is_listeners_own = found.st_uid == listener and not _may_be_anyone(found.st_uid)
    return here if found.st_mode & stat.S_IWOTH and not is_listeners_own else None
