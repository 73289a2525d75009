"""Who may call, and in which role. The node imports this, so it does without gRPC."""

import hashlib
import hmac
import ipaddress
import re
from typing import NamedTuple

from ascend_store.admin.credentials import Reloaded, Tls, parse_tls, parse_tokens
from ascend_store.core.errors import SettingsError
from ascend_store.node.desk.messages import RefusalError
from ascend_store.settings import Settings

_ADMIN_ORGANIZATION = "O=ascend-store-admin"
_ATTRIBUTE = re.compile(r"(?:\\.|[^,+\\])+")  # of a subject, as RFC 2253 writes it


class Identity(NamedTuple):
    name: str
    is_admin: bool


class Access:
    """Of the TCP address. Raises `SettingsError` if the settings would leave it open."""

    def __init__(self, settings: Settings) -> None:
        if bool(settings.admin_cert) != bool(settings.admin_key):
            raise SettingsError("settings admin_cert and admin_key: give both or neither")
        if settings.admin_client_ca and not settings.admin_cert:
            raise SettingsError("setting admin_client_ca needs admin_cert and admin_key")
        token_files = {
            "admin_token_file": settings.admin_token_file,
            "admin_read_token_file": settings.admin_read_token_file,
        }
        self.is_open = not (settings.admin_client_ca or any(token_files.values()))
        lacks = ["TLS (admin_cert and admin_key)"] * (not settings.admin_cert)
        lacks += ["a token or client certificates (admin_token_file or admin_client_ca)"] * (
            self.is_open
        )
        if lacks and not settings.insecure and not is_loopback(settings.admin):
            raise SettingsError(
                f"setting admin: {settings.admin} is not loopback, so it needs "
                f"{' and '.join(lacks)}, or else --insecure"
            )
        self._tokens = [
            Reloaded(_identities, **{name: path}) for name, path in token_files.items() if path
        ]
        self.tls: Reloaded[Tls] | None = None
        if settings.admin_cert:
            self.tls = Reloaded(
                parse_tls,
                admin_cert=settings.admin_cert,
                admin_key=settings.admin_key,
                admin_client_ca=settings.admin_client_ca,
            )

    def identify(self, authorization: str, subject: str | None) -> Identity:
        """By the call's header, and the subject of a certificate that TLS has verified."""
        if self.is_open:
            return Identity("anyone", is_admin=True)
        shown = []
        if subject is not None:
            is_admin = _ADMIN_ORGANIZATION in _ATTRIBUTE.findall(subject)
            shown.append(Identity(f"certificate {subject}", is_admin))
        if self._tokens and (authorization or not shown):
            shown.append(self._bearer(authorization))
        if not shown:
            raise RefusalError("UNAUTHENTICATED", "this node needs a client certificate")
        return Identity(" with ".join(s.name for s in shown), any(s.is_admin for s in shown))

    def _bearer(self, authorization: str) -> Identity:
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise RefusalError(
                "UNAUTHENTICATED", "this node needs a token, as `authorization: Bearer TOKEN`"
            )
        given = _digest(token.strip())
        known = (entry for file in self._tokens for entry in file.get())
        if matches := [identity for ours, identity in known if hmac.compare_digest(ours, given)]:
            return matches[-1]  # the lesser role, if it is in both files
        raise RefusalError("UNAUTHENTICATED", "the token is not one of this node's")


def check(settings: Settings) -> None:
    """Before the node takes or replaces anything."""
    assert settings.admin_dir is not None
    if settings.admin_dir.resolve().is_relative_to(settings.dir.resolve()):
        raise SettingsError(
            f"setting admin_dir: {settings.admin_dir} is inside {settings.dir}, which engines mount"
        )
    if settings.admin:
        Access(settings)


def _identities(**files: str) -> list[tuple[bytes, Identity]]:
    ((setting, text),) = files.items()
    is_admin = setting == "admin_token_file"
    kind = "admin token" if is_admin else "read-only token"
    names = parse_tokens(text, f"setting {setting}")
    return [(_digest(token), Identity(f"{kind} {name}", is_admin)) for token, name in names.items()]


def _digest(token: str) -> bytes:
    """Of one length, so that a comparison's time tells nothing of a token's."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
