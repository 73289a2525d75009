"""Pagination of the List RPCs. In this module a *page* is one response's part of a list.

The page token holds the position in the list, so any node can continue the list.
"""

import base64
import zlib
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from ascend_store.admin.messages import RpcError

T = TypeVar("T")

_DEFAULT_SIZE, _MAX_SIZE = 100, 1000


class Paged(Protocol):
    """A request of a List RPC, which has the fields for pagination."""

    page_size: int
    page_token: str


def size(request: Paged) -> int:
    """Return the most entries that one response to this List request may have.

    That is the request's `page_size`, after applying the default and the upper limit.
    """
    if request.page_size < 0:
        raise RpcError("INVALID_ARGUMENT", "page_size is negative")
    return min(request.page_size or _DEFAULT_SIZE, _MAX_SIZE)


def token(request: Paged, position: str) -> str:
    """Encode a position in a list as a `page_token`, or return "" for an empty position.

    The token is valid only in a request of the same type as `request`.
    """
    data = position.encode()
    checksum = zlib.crc32(type(request).__name__.encode() + data).to_bytes(4, "big")
    return base64.urlsafe_b64encode(checksum + data).decode() if position else ""


def position(request: Paged) -> str:
    """Decode the request's `page_token` into a position in the list. It is "" at the list's
    start.
    """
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
    """Sort `entries` by `key`, and return the part that this List request asks for, together with
    the `page_token` for the next part.
    """
    after, limit = position(request), size(request)
    rest = sorted((entry for entry in entries if key(entry) > after), key=key)
    return rest[:limit], token(request, key(rest[limit - 1])) if len(rest) > limit else ""
