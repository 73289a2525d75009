"""The parser for Redis URLs.

No error message quotes the URL, since a mistyped password can end up in any part of it.
"""

import codecs
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from ascend_store.backend.addresses import join_host_port
from ascend_store.core.errors import SettingsError
from ascend_store.settings import parse_size

Address = tuple[str, int]
"""A host and a port, or a unix socket's path and 0."""

_URL = re.compile(
    r"(?P<scheme>(?P<name>redis|rediss|valkey)(?P<kind>\+cluster|\+unix)?)://"
    r"(?:(?P<user>[^:/?]*):(?P<password>[^/?]*)@)?"
    r"(?P<hosts>[^/?#@]*)(?P<path>/[^?#@]*)?(?:\?(?P<query>[^#@]*))?",
    re.IGNORECASE,
)
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_MAX_PASSWORD_BYTES = 1 << 16


@dataclass(frozen=True)
class Url:
    """A parsed Redis URL. Its `label` has no credentials, so it is safe to log."""

    label: str
    addresses: list[Address]
    is_cluster: bool
    """Whether the URL's scheme ends in `+cluster`. If this is False, the client may still discover
    later that the server belongs to a cluster, for example from a redirect.
    """
    db: int
    username: bytes | None
    password: bytes | None = field(repr=False)
    tls_files: dict[str, str] | None
    """The TLS files by redis-py's option names, or None without TLS."""
    size_bytes: int | None = None
    """The most memory that the pool's pages may use, on all servers together."""


def join_address(address: Address) -> str:
    host, port = address
    return host if port == 0 else join_host_port(host, port)


def parse_url(text: str) -> Url:
    """Parse a URL and read the files that it names. Raise `SettingsError` if it is invalid."""
    url = _URL.fullmatch(text.strip())
    if url is None:
        raise SettingsError(
            "expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or the same with rediss, valkey "
            "or redis+cluster; in a password, write / as %2F and ? as %3F"
        )
    scheme, kind, path = url["scheme"].lower(), (url["kind"] or "").lower(), url["path"] or "/"
    has_tls = url["name"].lower() == "rediss"
    known = ("db", "size", "password_file", *(_TLS_FILES if has_tls else ()))
    options = _parse_options(url["query"] or "", scheme, known)
    password = unquote_to_bytes(url["password"] or "") or None
    if "password_file" in options:
        if password:
            raise SettingsError("the URL gives both a password and password_file")
        password = _read_password(Path(options.pop("password_file")))
    if kind == "+unix":
        if url["hosts"] or path == "/" or has_tls:
            raise SettingsError("expected redis+unix:///PATH, with three slashes and no TLS")
        addresses, path = [(unquote(path), 0)], "/"
    else:
        addresses = [_parse_address(host) for host in url["hosts"].split(",")]
    if len(addresses) > 1 and kind != "+cluster":
        raise SettingsError(f"several hosts need {scheme}+cluster://")
    if path != "/" and "db" in options:
        raise SettingsError("the URL gives the database twice")
    number = options.pop("db", path.strip("/") or "0")
    if not re.fullmatch("[0-9]{1,9}", number):
        raise SettingsError("the database must be a number")
    db = int(number)
    if db and kind == "+cluster":
        raise SettingsError("a cluster takes no database number")
    size_bytes = _parse_size_option(options.pop("size")) if "size" in options else None
    suffix = "" if not db else f"?db={db}" if kind == "+unix" else f"/{db}"
    return Url(
        label=f"{scheme}://{','.join(map(join_address, addresses))}{suffix}",
        addresses=addresses,
        is_cluster=kind == "+cluster",
        db=db,
        username=unquote_to_bytes(url["user"] or "") or None,
        password=password,
        tls_files=_check_tls_files(options) if has_tls else None,
        size_bytes=size_bytes,
    )


def _parse_size_option(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise SettingsError("the option size must be from 1MiB to 1PiB, such as 64GiB") from None


def _parse_address(text: str) -> Address:
    host = _HOST.fullmatch(text)
    if host is None or not 0 < (port := int(host["port"] or 6379)) < 1 << 16:
        raise SettingsError("expected HOST or HOST:PORT in the URL, with a port from 1 to 65535")
    return host["v6"] or host["name"], port


def _parse_options(query: str, scheme: str, known: tuple[str, ...]) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if name in _TLS_FILES and name not in known:
            raise SettingsError(f"the option {name} needs rediss://")
        if name not in known:
            raise SettingsError(f"{scheme}:// has no option {name!r}, only {', '.join(known)}")
        if name in options or not value:
            raise SettingsError(f"the option {name} needs exactly one value")
        options[name] = unquote(value)
    return options


def _read_password(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise SettingsError(f"password_file: there is no file {path}")
        with path.open("rb") as file:
            data = file.read(_MAX_PASSWORD_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"password_file: cannot read {path}: {error.strerror}") from None
    lines = [line for line in data.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip()]
    if len(lines) != 1 or b"\0" in data or len(data) > _MAX_PASSWORD_BYTES:
        raise SettingsError(f"password_file: {path} must be one line of UTF-8, of at most 64 KiB")
    return lines[0]


def _check_tls_files(options: dict[str, str]) -> dict[str, str]:
    """Return the absolute paths of the TLS files, after checking that they load.

    A bad file then fails at startup, instead of looking like an outage later.
    """
    files = {name: str(Path(path).absolute()) for name, path in options.items()}
    for name, path in files.items():
        if not Path(path).is_file():
            raise SettingsError(f"{name}: there is no file {path}")
    authority, certificate, key = (files.get(name) for name in _TLS_FILES)
    if key and not certificate:
        raise SettingsError("ssl_keyfile needs ssl_certfile")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if authority:
            context.load_verify_locations(authority)
    except OSError as error:
        raise SettingsError(f"ssl_ca_certs: cannot load {authority} as PEM: {error}") from None
    try:
        if certificate:
            context.load_cert_chain(certificate, key, password="")  # OpenSSL must not prompt
    except OSError as error:
        raise SettingsError(
            f"ssl_certfile: cannot load {certificate} and its unencrypted key as PEM: {error}"
        ) from None
    return files
