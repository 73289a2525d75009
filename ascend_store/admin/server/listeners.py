"""Runs the admin API's gRPC servers, on the unix socket and optionally on TCP.

Each server has its own limits, so that TCP callers cannot lock the node's owner out.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Mapping
from urllib.parse import quote

import grpc

from ascend_store.admin.node_client import NodeClient
from ascend_store.admin.rpcs.context import Rpc
from ascend_store.admin.server import dispatch, health, local_users, reflection
from ascend_store.admin.server.access import (
    CREDENTIAL_SETTINGS,
    AccessControl,
    CallerIdentity,
    identify_owner,
)
from ascend_store.admin.server.credentials import ReloadingFiles, Tls
from ascend_store.core.errors import SettingsError
from ascend_store.ipc.socket_dir import prepare_admin
from ascend_store.settings import Settings

logger = logging.getLogger(__name__)

_SOCKET = "admin.sock"
_MAX_SOCKET_PATH, _MAX_CALLS = 107, 1024
_CHECK_INTERVAL_S = 0.5
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Otherwise two nodes could share a port, and split its calls.
    ("grpc.max_receive_message_length", 16 << 20),
    ("grpc.keepalive_time_ms", 60_000),  # This frees the streams of clients that have vanished.
]


class Listeners:
    """Owns the gRPC servers, and restores the unix socket if it is deleted."""

    def __init__(
        self, settings: Settings, rpcs: Mapping[str, Rpc], node_client: NodeClient
    ) -> None:
        self._settings, self._rpcs, self._health = settings, rpcs, health.Health(node_client)
        self._node_client = node_client
        self._servers: list[grpc.aio.Server] = []
        """The gRPC servers. The last one is the server on the unix socket."""
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> dict[str, str]:
        """Start the servers, and return their addresses as fields of the node's status."""
        addresses = {}
        if self._settings.admin:
            addresses["admin_tcp_address"] = self._listen_on_tcp()
        addresses["admin_address"] = self._listen_on_unix_socket()
        for server in self._servers:
            await server.start()
        self._watcher = asyncio.create_task(self._watch_files())
        return addresses

    async def stop(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        for server in self._servers:
            await server.stop(None)

    async def _watch_files(self) -> None:
        """Restore a deleted socket, and fail the health probes while a credential file is gone."""
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            faults = [
                f"setting {name}: {path} is gone, and the node could not start again without it"
                for name in CREDENTIAL_SETTINGS
                if (path := getattr(self._settings, name)) and not os.path.exists(path)  # noqa: PTH110 (Path.exists raises on EACCES)
            ]
            try:
                await self._restore_socket()
            except (OSError, SettingsError) as error:
                faults.append(f"cannot restore the admin socket: {error}")
            if faults != (before := self._node_client.faults.get("admin", [])):
                for fault in set(faults).difference(before):
                    logger.error("%s", fault)
                self._node_client.faults["admin"] = faults
                self._node_client.update_status(faults=faults)

    async def _restore_socket(self) -> None:
        assert self._settings.admin_dir is not None
        prepare_admin(self._settings.admin_dir)
        if (path := self._settings.admin_dir / _SOCKET).is_socket():
            return
        await self._servers[-1].stop(None)  # Stop first, since gRPC then unlinks the path.
        del self._servers[-1]
        address = self._listen_on_unix_socket()
        await self._servers[-1].start()
        self._node_client.update_status(admin_address=address)
        logger.warning("%s was deleted, and the node has recreated it", path)

    def _listen_on_unix_socket(self) -> str:
        folder = self._settings.admin_dir
        assert folder is not None
        owner = CallerIdentity(f"the owner, uid {os.getuid()}", is_admin=True)
        server, path = self._server(lambda _: owner), str(folder / _SOCKET)
        mask = os.umask(0o177)
        try:
            prepare_admin(folder)
            if len(os.fsencode(path)) > _MAX_SOCKET_PATH or quote(os.fsencode(path)) != path:
                # A socket's path has a length limit, and gRPC clients disagree about escapes in it.
                path = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}/{_SOCKET}"
            (folder / _SOCKET).unlink(missing_ok=True)
            server.add_insecure_port(f"unix://{path}")
        except (OSError, RuntimeError):
            raise SettingsError(f"setting admin_dir: cannot make {folder / _SOCKET}") from None
        finally:
            os.umask(mask)
        return f"unix://{path}"

    def _listen_on_tcp(self) -> str:
        access, address = AccessControl(self._settings), self._settings.admin

        def identify(context: dispatch.Grpc) -> CallerIdentity:
            if access.is_for_owner_only:
                return identify_owner(_local_user(dispatch.peer(context), bound, port))
            header = dict(context.invocation_metadata() or ()).get("authorization", "")
            subjects = context.auth_context().get("x509_subject", ())
            subject = next((each.decode(errors="replace") for each in subjects), None)
            name, is_admin = access.identify(str(header), subject)
            return CallerIdentity(f"{name} at {dispatch.peer(context)}", is_admin)

        server, host = self._server(identify), address.rpartition(":")[0]
        # `localhost` has an IPv4 and an IPv6 address. gRPC would accept binding only one of them,
        # and callers of the other would then reach whichever process has that port.
        bound = address.replace("localhost:", "127.0.0.1:") if host == "localhost" else address
        try:
            if access.tls:
                port = server.add_secure_port(bound, _credentials(access.tls))
            else:
                port = server.add_insecure_port(bound)
        except RuntimeError:
            raise SettingsError(
                f"setting admin: cannot listen on {address}: {_bind_error(bound)}"
            ) from None
        if access.is_open:
            logger.warning("anyone who can reach %s:%d has the admin role", host, port)
        return f"{host}:{port}"

    def _server(self, identify: dispatch.Identify) -> grpc.aio.Server:
        handlers = [dispatch.handler(self._rpcs, identify), self._health.handler()]
        server = grpc.aio.server(
            handlers=handlers + reflection.handlers(),
            options=_OPTIONS,
            maximum_concurrent_rpcs=_MAX_CALLS,
        )
        self._servers.append(server)
        return server


def _local_user(peer: str, bound: str, port: int) -> int | None:
    """Return the uid of the local user who connected from the address `peer`, or None if the kernel
    cannot confirm it.

    `peer` and the server's address `bound` are both `HOST:PORT`. The server's port is taken from
    `port`, and not from `bound`.
    """
    peer_host, _, peer_port = peer.rpartition(":")
    own_host = bound.rpartition(":")[0]
    client = peer_host.strip("[]"), int(peer_port)
    return local_users.owner_of_connection(client, server=(own_host.strip("[]"), port))


def _credentials(files: ReloadingFiles[Tls]) -> grpc.ServerCredentials:
    """Return server credentials that pick up changed certificate files at each new connection."""
    current = files.get()

    def configuration() -> grpc.ServerCertificateConfiguration:
        pairs = [(current.key, current.cert)]
        return grpc.ssl_server_certificate_configuration(pairs, current.client_ca)

    def reload_on_connect() -> grpc.ServerCertificateConfiguration | None:
        nonlocal current
        before, current = current, files.get()
        return None if current is before else configuration()

    return grpc.dynamic_ssl_server_credentials(
        configuration(),
        reload_on_connect,  # type: ignore[arg-type]  # None means no change
        require_client_authentication=current.client_ca is not None,
    )


def _bind_error(address: str) -> str:
    """Find out why an address cannot be bound, which gRPC does not report."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        with socket.socket(family) as sock:
            sock.bind((host.strip("[]"), int(port)))
    except OSError as error:
        return error.strerror or str(error)
    return "gRPC cannot use it, or cannot use this kind of admin_key"
