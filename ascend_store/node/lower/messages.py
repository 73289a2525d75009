"""Between a node and its children, which are always of the same release."""

from enum import Enum, auto
from typing import Any

from ascend_store.core.pages import Listing, Shape, Tier
from ascend_store.pool.wire import Broken, Message, Ready


class Op(Enum):
    EXISTS = auto()
    PUT = auto()
    GET = auto()
    LIST = auto()
    """Exchange listings with the directory whose key is given."""


LANES = {Op.EXISTS: 2, Op.PUT: 2, Op.GET: 4, Op.LIST: 1}
"""How many calls of each kind run at once. None waits behind another kind."""


class Start(Message, kw_only=True):
    """It brings the memory's descriptor, unless the child is to lend memory of its own."""

    tier: Tier
    settings: dict[str, Any]
    node_pid: int
    lend_bytes: int = 0


class Call(Message, kw_only=True):
    """About those shards of some pages that have a size in `shape`."""

    op: Op
    keys: bytes
    shape: Shape
    offsets: list[int]
    listings: tuple[tuple[Listing, int], ...] = ()


class State(Message, kw_only=True):
    """The child's first word once it is connected, and again whenever the figures change."""

    figures: dict[str, int]


class Done(Message, kw_only=True):
    results: bytes
    """A `Result` for each page. `WRONG_SIZE` stands for any value that is not intact."""
    tainted: bool = False
    """The library might yet write to the pages that are not `OK`."""
    listings: tuple[tuple[Listing, int], ...] = ()
    refusal: str = ""
    """Why a put found the store `FULL`, if its client can tell."""


Order = Start | Call | Ready
Word = State | Done | Broken
