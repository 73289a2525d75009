"""What a request may say of its own pages, and what the node is told of that."""

from typing import NamedTuple

from ascend_store.compat import StrEnum
from ascend_store.core.pages import PageOwner

HONOURED, REFUSED = "hints_honoured.", "hints_refused."
"""The start of a count's name. A `HintKind` or a `HintRefusal` ends it."""


class HintKind(StrEnum):
    KEEP = "keep"
    RELEASE = "release"
    LAST_TURN = "last_turn"
    NO_STORE = "no_store"


class HintRefusal(StrEnum):
    """docs/guides/engines/request-hints.md explains each."""

    MALFORMED = "malformed"
    NOT_ALLOWED = "not_allowed"
    OVER_QUOTA = "over_quota"
    TOO_MANY = "too_many"
    NO_NODE = "no_node"


class Hint(NamedTuple):
    keeps: tuple[tuple[str, float], ...] = ()
    """Each a name to release it by, which may be empty, and its seconds."""
    releases: tuple[str, ...] = ()
    is_last_turn: bool = False
    stores: bool = True

    @property
    def num_for_node(self) -> int:
        return len(self.keeps) + len(self.releases) + self.is_last_turn


class HintMessage(NamedTuple):
    """A hint and its request's keys. One is sent at admission, and one at the end."""

    hint: Hint
    request: bytes
    """Random, since users choose their requests' ids."""
    has_ended: bool
    origin: PageOwner
    prefix: bytes
    """This and the next two are as in a `Question`."""
    per_page: int
    checkpoints: bytes
    pages: tuple[tuple[bytes, int], ...]
    """Those to keep, from the chain's head on: keys, and the bytes that each of them takes."""
