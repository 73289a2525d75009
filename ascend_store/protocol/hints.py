"""The hints that a request may give about its own pages, and their message to the node."""

from typing import NamedTuple

from ascend_store.compat import StrEnum
from ascend_store.core.pages import PageOwner

HONOURED, REFUSED = "hints_honoured.", "hints_refused."
"""The prefixes of the counters' names. A `HintKind` or a `HintRefusal` follows."""


class HintKind(StrEnum):
    KEEP = "keep"
    RELEASE = "release"
    LAST_TURN = "last_turn"
    NO_STORE = "no_store"


class HintRefusal(StrEnum):
    """Why a hint was refused. docs/guides/engines/request-hints.md explains each."""

    MALFORMED = "malformed"
    NOT_ALLOWED = "not_allowed"
    OVER_QUOTA = "over_quota"
    TOO_MANY = "too_many"
    NO_NODE = "no_node"


class Hint(NamedTuple):
    keeps: tuple[tuple[str, float], ...] = ()
    """Each keep's name and TTL in seconds. The name, which may be empty, is used to release it."""
    releases: tuple[str, ...] = ()
    is_last_turn: bool = False
    stores: bool = True

    @property
    def num_for_node(self) -> int:
        """How many parts of this hint the node must act on."""
        return len(self.keeps) + len(self.releases) + (1 if self.is_last_turn else 0)


class HintMessage(NamedTuple):
    """A hint and its request's keys. It is sent when the request starts and when it ends."""

    hint: Hint
    request_id: bytes
    """A random id for the request, since users choose the engine's own ids."""
    has_ended: bool
    owner: PageOwner
    prefix: bytes
    """This field and the next two are as in a `LookupRequest`."""
    keys_per_page: int
    checkpoints: bytes
    pages: tuple[tuple[bytes, int], ...]
    """The pages to keep, from the chain's head on, as packed keys and the size of each page."""
