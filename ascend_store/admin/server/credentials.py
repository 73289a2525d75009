"""Reads the files of tokens and certificates, and reloads them when they change."""

import codecs
import logging
import os
import re
import ssl
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from ascend_store.core.errors import SettingsError
from ascend_store.ipc.shared_memory import memory_file
from ascend_store.settings import read_file

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TOKEN_LINE = re.compile(r"(?:(.{1,100}?):\s+)?([!-~]{1,4096})")


class Tls(NamedTuple):
    """The server's certificate chain and key, and the CA of its clients, all in PEM."""

    cert: bytes
    key: bytes
    client_ca: bytes | None


class ReloadingFiles(Generic[T]):
    """Provides the parsed contents of credential files, and picks up changes to them. If a change
    makes the files invalid, their last valid contents stay in use.

    The files are reread at every use, because a modification time can miss a change: its resolution
    is coarse, and a symlink may be pointed at another file.
    """

    def __init__(self, parse: Callable[..., T], **paths: Path | None) -> None:
        """Read the files for the first time. `parse` gets each file's text as a keyword argument,
        named after the setting that gives the file's path.
        """
        self._parse, self._paths = parse, {name: path for name, path in paths.items() if path}
        self._texts, self._error = self._read(), ""
        self._value = parse(**self._texts)

    def get(self) -> T:
        """Reread the files, and return their latest valid contents."""
        try:
            if (texts := self._read()) != self._texts:
                self._value, self._texts = self._parse(**texts), texts
                logger.info("reloaded %s", ", ".join(texts))
            self._error = ""
        except SettingsError as error:
            if str(error) != self._error:
                self._error = str(error)
                logger.warning("%s; the previous contents stay in use", error)
        return self._value

    def _read(self) -> dict[str, str]:
        return {name: read_text(path, f"setting {name}") for name, path in self._paths.items()}


class TokenFile:
    """A file of bearer tokens. A token is valid only while it is in the file.

    The file must be well formed at the start. After that, a malformed line is skipped, and a file
    that cannot be read has no tokens. There is no fallback to earlier contents, so a mistake in an
    edit cannot undo a revocation.
    """

    def __init__(self, path: Path, setting: str) -> None:
        self._path, self._what = path, f"setting {setting}"
        self._text: str | None = read_text(path, self._what)
        self._tokens = parse_tokens(self._text, self._what)

    def tokens(self) -> dict[str, str]:
        """Reread the file, and return a dict from each bearer token to the name of its holder."""
        try:
            text = read_text(self._path, self._what)
        except SettingsError as error:
            if self._text is not None:
                logger.warning("%s; none of its tokens is accepted", error)
            self._text, self._tokens = None, {}
            return self._tokens
        if text != self._text:
            self._text, (self._tokens, error_text) = text, _well_formed_tokens(text)
            if error_text:
                logger.warning(
                    "%s: %s; only well-formed tokens are accepted", self._what, error_text
                )
            else:
                logger.info("reloaded %s", self._what.removeprefix("setting "))
        return self._tokens


def read_text(path: Path, what: str) -> str:
    """Return a regular file's text, with a BOM and Windows line endings normalized away.

    `what` names the file in the message of a `SettingsError`.
    """
    with suppress(OSError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise SettingsError(f"{what}: {path} is not a plain file")
    data = read_file(path, what)
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8", errors="replace")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def parse_tokens(text: str, what: str) -> dict[str, str]:
    """Parse a token file into a dict from each token to the name of its holder. A line is `TOKEN`
    or `NAME: TOKEN`.

    Raise `SettingsError` if the text is malformed. The message never quotes a line.
    """
    names, error_text = _well_formed_tokens(text)
    if error_text:
        raise SettingsError(f"{what}: {error_text}")
    return names


def _well_formed_tokens(text: str) -> tuple[dict[str, str], str]:
    """Parse a token file, skipping malformed lines.

    Return a dict from each token to the name of its holder, and the first error, or "" if there is
    none.
    """
    names, error_text = {}, ""
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if match := not line.startswith("#") and _TOKEN_LINE.fullmatch(line):
            names[match[2]] = match[1] or f"on line {number}"
        elif line and not line.startswith("#") and not error_text:
            error_text = (
                f"line {number} is neither TOKEN nor NAME: TOKEN, "
                "where a token is up to 4096 ASCII characters with no space"
            )
    if not names and not error_text:
        error_text = "there is no token"
    return names, error_text


def parse_tls(admin_cert: str, admin_key: str, admin_client_ca: str | None = None) -> Tls:
    """Return the PEM texts as a `Tls`, or raise `SettingsError` if a certificate is missing or the
    key does not fit it.

    They are checked here because gRPC would accept anything, and fail later without giving a
    reason.
    """
    for name, text in (("admin_cert", admin_cert), ("admin_client_ca", admin_client_ca)):
        if text is not None and not has_certificate(text):
            raise SettingsError(f"setting {name}: the file has no certificate in PEM")
    if cause := key_error(admin_cert, admin_key):
        raise SettingsError(f"setting admin_key: it cannot be used with admin_cert: {cause}")
    client_ca = None if admin_client_ca is None else admin_client_ca.encode()
    return Tls(admin_cert.encode(), admin_key.encode(), client_ca)


def key_error(cert: str, key: str) -> str:
    """Return why the key cannot be used with the certificate, or "" if it can."""
    try:
        with _as_file(cert) as cert_path, _as_file(key) as key_path:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert_path, key_path, b"")
    except ssl.SSLError as error:
        return (error.reason or "").lower().replace("_", " ") or "no unencrypted key in PEM"
    return ""


def has_certificate(text: str) -> bool:
    """Return whether a text contains a certificate in PEM."""
    try:
        with _as_file(text) as path:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(path)
    except ssl.SSLError:
        return False
    return True


@contextmanager
def _as_file(text: str) -> Iterator[str]:
    """Yield the path of an in-memory file that contains `text`.

    The `ssl` module accepts only paths, and the original file may have changed since it was read.
    """
    data = text.encode()
    with os.fdopen(memory_file("pem", len(data)), "wb", buffering=0) as file:
        file.write(data)
        yield f"/proc/self/fd/{file.fileno()}"
