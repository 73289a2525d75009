"""Authenticates the admin API's callers, and gives each a role: admin or read-only.

The node's own process imports this module to check its settings, so it must not import gRPC.
"""

import hashlib
import hmac
import ipaddress
import re
from typing import NamedTuple

from ascend_store.admin.messages import RpcError
from ascend_store.admin.server.credentials import ReloadingFiles, Tls, TokenFile, parse_tls
from ascend_store.core.errors import SettingsError
from ascend_store.ipc import peer_trust
from ascend_store.settings import Settings

_ADMIN_ORGANIZATION = "O=ascend-store-admin"
_TOKEN_KINDS = {"admin_token_file": "admin token", "admin_read_token_file": "read-only token"}
CREDENTIAL_SETTINGS = ("admin_cert", "admin_key", "admin_client_ca", *_TOKEN_KINDS)
"""The settings that name the files which protect the TCP address."""
_ATTRIBUTE = re.compile(r"(?:\\.|[^,+\\])+")  # One attribute of an RFC 2253 subject.


class CallerIdentity(NamedTuple):
    """A caller's name for the audit log, and whether the caller has the admin role."""

    name: str
    is_admin: bool


class AccessControl:
    """Authenticates the callers on the TCP address.

    The constructor raises `SettingsError` for settings that are unsafe or incomplete.
    """

    def __init__(self, settings: Settings) -> None:
        if bool(settings.admin_cert) != bool(settings.admin_key):
            raise SettingsError("settings admin_cert and admin_key: give both or neither")
        if settings.admin_client_ca and not settings.admin_cert:
            raise SettingsError("setting admin_client_ca needs admin_cert and admin_key")
        token_files = {
            "admin_token_file": settings.admin_token_file,
            "admin_read_token_file": settings.admin_read_token_file,
        }
        has_login = bool(settings.admin_client_ca or any(token_files.values()))
        self.is_open = not has_login and settings.insecure
        """Whether every caller has the admin role, with no authentication."""
        self.is_for_owner_only = not has_login and not settings.insecure
        """Whether only the node's own user and root may call. That is so when no authentication is
        configured and `insecure` is off, in which case the address must be on loopback.
        """
        missing = []
        if not settings.admin_cert:
            missing.append("TLS (admin_cert and admin_key)")
        if not has_login:
            missing.append("a token or client certificates (admin_token_file or admin_client_ca)")
        if missing and not settings.insecure and not is_loopback(settings.admin):
            raise SettingsError(
                f"setting admin: {settings.admin} is not loopback, so it needs "
                f"{' and '.join(missing)}, or else --insecure"
            )
        self._tokens = {name: TokenFile(path, name) for name, path in token_files.items() if path}
        self.tls: ReloadingFiles[Tls] | None = None
        if settings.admin_cert:
            self.tls = ReloadingFiles(
                parse_tls,
                admin_cert=settings.admin_cert,
                admin_key=settings.admin_key,
                admin_client_ca=settings.admin_client_ca,
            )

    def identify(self, authorization: str, subject: str | None) -> CallerIdentity:
        """Identify a caller by its `authorization` header and its verified certificate."""
        if self.is_open:
            return CallerIdentity("anyone", is_admin=True)
        identities = []
        if subject is not None:
            is_admin = _ADMIN_ORGANIZATION in _ATTRIBUTE.findall(subject)
            identities.append(CallerIdentity(f"certificate {subject}", is_admin))
        if self._tokens and (authorization or not identities):
            identities.append(self._identify_by_token(authorization))
        if not identities:
            raise RpcError("UNAUTHENTICATED", "this node needs a client certificate")
        return CallerIdentity(
            " with ".join(s.name for s in identities), any(s.is_admin for s in identities)
        )

    def _identify_by_token(self, authorization: str) -> CallerIdentity:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise RpcError(
                "UNAUTHENTICATED", "this node needs a token, as `authorization: Bearer TOKEN`"
            )
        given = _digest(token.strip())
        matches = [
            CallerIdentity(
                f"{_TOKEN_KINDS[setting]} {name}", is_admin=setting == "admin_token_file"
            )
            for setting, file in self._tokens.items()
            for ours, name in file.tokens().items()
            if hmac.compare_digest(_digest(ours), given)
        ]
        if matches:
            return matches[-1]  # A token that is in both files is read-only.
        raise RpcError("UNAUTHENTICATED", "the token is not one of this node's")


def check(settings: Settings) -> None:
    """Raise `SettingsError` for admin settings that are unsafe or have no effect.

    The node calls this at start-up, before it acquires any resource.
    """
    assert settings.admin_dir is not None
    if settings.admin_dir.resolve().is_relative_to(settings.dir.resolve()):
        raise SettingsError(
            f"setting admin_dir: {settings.admin_dir} is inside {settings.dir}, which engines mount"
        )
    if settings.admin:
        AccessControl(settings)
    elif unused := [name for name in CREDENTIAL_SETTINGS if getattr(settings, name)]:
        raise SettingsError(
            f"setting admin is not set, so {', '.join(unused)} would have no effect: TLS and "
            "tokens protect only a TCP address. Add --admin [HOST:]PORT, or remove those settings"
        )


def identify_owner(uid: int | None) -> CallerIdentity:
    """Return an admin identity for a caller on loopback whose `uid` is the node's user or root.
    Raise `RpcError` for any other caller, or if `uid` is None.

    Those two users need no token, because they could open the admin unix socket anyway.
    """
    if uid is None or not peer_trust.is_own_user_or_root(uid):
        raise RpcError(
            "UNAUTHENTICATED",
            "this node has no tokens, so it takes calls only from its own user and root. "
            "For others, start it with --admin-token-file",
        )
    return CallerIdentity(f"the owner, uid {uid}", is_admin=True)


def _digest(token: str) -> bytes:
    """Return the SHA-256 of a bearer token. Tokens are compared by their digests, which all have
    one length, so that the time of a comparison does not reveal a token's length.
    """
    return hashlib.sha256(token.encode(errors="replace")).digest()


def is_loopback(address: str) -> bool:
    """Return whether a `HOST:PORT` address can be reached only from this host."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
