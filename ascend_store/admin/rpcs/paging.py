"""Pagination of lists. The token holds the position, so any node can continue a list."""

import base64
import zlib
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from ascend_store.admin.messages import RpcError

T = TypeVar("T")

_DEFAULT_SIZE, _MAX_SIZE = 100, 1000


class Paged(Protocol):
    """A request for one page of a list."""

    page_size: int
    page_token: str


def size(request: Paged) -> int:
    """Return how many entries the page may have, after applying the default and the limit."""
    if request.page_size < 0:
        raise RpcError("INVALID_ARGUMENT", "page_size is negative")
    return min(request.page_size or _DEFAULT_SIZE, _MAX_SIZE)


def token(request: Paged, position: str) -> str:
    """Return a token that only this type of request accepts, or "" for an empty position."""
    data = position.encode()
    checksum = zlib.crc32(type(request).__name__.encode() + data).to_bytes(4, "big")
    return base64.urlsafe_b64encode(checksum + data).decode() if position else ""


def position(request: Paged) -> str:
    """Return the position in the request's token, which is empty for the first page."""
    try:
        found = base64.urlsafe_b64decode(request.page_token)[4:].decode()
    except ValueError:
        found = ""
    if token(request, found) != request.page_token:
        raise RpcError(
            "INVALID_ARGUMENT",
            "page_token is invalid: pass the next_page_token of an earlier reply",
        )
    return found


def page(request: Paged, entries: Iterable[T], key: Callable[[T], str]) -> tuple[list[T], str]:
    """Return the entries that the request asks for, sorted by key, and the next token."""
    after, limit = position(request), size(request)
    rest = sorted((entry for entry in entries if key(entry) > after), key=key)
    return rest[:limit], token(request, key(rest[limit - 1])) if len(rest) > limit else ""
