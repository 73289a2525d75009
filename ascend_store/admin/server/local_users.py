"""Finds the local user who opened a TCP connection, through the kernel's sock_diag interface."""

import ipaddress
import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_ESTABLISHED = 1
_NO_COOKIE = b"\xff" * 8
_HEADER = struct.Struct("=IHHII")  # struct nlmsghdr
_REQUEST = struct.Struct("=BBxxI")  # struct inet_diag_req_v2, up to the socket's id
_ADDRESSES = struct.Struct("!HH16s16s4x")  # struct inet_diag_sockid, up to its cookie
_REPLY = struct.Struct("=xB2x48x12xII")  # struct inet_diag_msg: the state, the uid, the inode


def owner_of_connection(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """Return the uid that owns the client's socket of a TCP connection within this host, or None if
    the kernel cannot confirm it. `client` and `server` are the (host, port) of the two ends.
    """
    source, destination = (ipaddress.ip_address(host) for host, _ in (client, server))
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << _TCP_ESTABLISHED)
    request += _ADDRESSES.pack(client[1], server[1], source.packed, destination.packed) + _NO_COOKIE
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + request)
            reply = kernel.recv(8192, socket.MSG_DONTWAIT)
    except OSError:
        return None
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # A socket that its process has closed has no inode, and may be shown as root's.
    return int(uid) if state == _TCP_ESTABLISHED and inode else None
