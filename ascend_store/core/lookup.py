"""A lookup's request and its result, as the scheduler uses them and as they cross the socket.

Both describe a prompt by its *aligned positions*. Entry i of a packed field is about the page that
ends at token `(i + 1) * spec.alignment`. The other messages are in `protocol/wire.py`.
"""

from typing import Annotated

import msgspec

from ascend_store.core.pages import LayoutCompatKey, LayoutEntry, PageOwner, Tier
from ascend_store.core.reasons import Mode, Reason

Name = Annotated[str, msgspec.Meta(max_length=1024)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]
MAX_SECONDS = 1e8
Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)]

MAX_REQUEST_CHARS = 256
"""The length to which the pool truncates a request's id. The limit is needed because an engine's
users can choose ids of any length.
"""


class Message(msgspec.Struct, tag=True):
    """The base of every message between an engine and its node."""

    id: int = 0
    """The client chooses this id, and the reply repeats it. It is also the id of any lease."""


class LookupRequest(Message, tag="Lookup", kw_only=True):
    """Asks the node which of one prompt's pages the pool has.

    `KeyChain.lookup_request` builds it.
    """

    prefix: bytes
    """The packed keys of the prefix pages. Key i names the page that ends at token `(i + 1) *
    spec.alignment`.
    """
    keys_per_page: Positive = msgspec.field(name="per_page")
    """The number of keys in `prefix` for each whole page. The last of them names the whole page,
    and the others name short pages."""
    checkpoints: bytes
    """The packed keys of the state checkpoints. Key i names the checkpoint at token `(i + 1) *
    spec.alignment`.
    """
    has_prefix: bool = True
    """False for a model without full attention. Then `prefix` names no pages, and only serves to
    detect where prompts fork."""
    layout_entry: LayoutEntry = msgspec.field(name="listing", default=LayoutEntry())
    """The layout of the requesting engine."""
    directory: bytes = b""
    """The key of the model's layout directory, which is a record that lists the layouts in which
    engines have saved pages. The node searches the lower tiers in each of those layouts.
    """
    spans_nodes: bool = False
    """Whether the node must search only the backend. This is set if the engine's ranks use several
    nodes, because only the backend then has every shard of a page. It is also set under direct
    transfer.
    """
    owner: PageOwner = msgspec.field(name="origin", default=PageOwner())
    """The owner of the prefix pages."""
    request_id: Name = msgspec.field(name="request", default="")
    """The id of the engine's request that this lookup is for. The node uses the id, with
    `num_tokens` and `adapter`, to explain later why the request missed.
    """
    num_tokens: Count = 0
    adapter: Name = ""
    """The fingerprint of the request's LoRA adapter."""
    wait_s: Seconds = 0.0
    """How long the node may wait for the lower tiers before it replies with what it knows."""
    direct_engine: Name | None = msgspec.field(name="direct", default=None)
    """Under direct transfer, the engine name with which the engine's ranks have registered at the
    node, so that the node can check that they are able to load from the backend. It is None without
    direct transfer.
    """
    is_repeat: bool = False
    """Whether this lookup repeats another one for the same request, for example to poll for pages
    that are still being saved. The node answers a repeat, but leaves it out of its statistics and
    does not mark the pages as used.
    """
    is_refresh: bool = False
    """Whether the node has been sent a lookup for this request before, because the request is still
    queued or was preempted. That is no reuse of the prompt, so the node learns nothing from it. It
    only delays the eviction of the found pages, and updates its record of why the request missed.
    """


class LookupResult(Message, tag="Found", kw_only=True):
    """The node's reply to a `LookupRequest`: which of the prompt's pages the pool had, and in which
    tier. The pages may still be evicted before they are loaded.
    """

    prefix: bytes = b""
    """For each key of the request's `prefix`, the nearest `Tier` that has the page, or 0."""
    checkpoints: bytes = b""
    """For each key of the request's `checkpoints`, the nearest `Tier` that has the page, or 0."""
    num_seen: int = 0
    """An estimate of how many leading keys of the request's `prefix` an earlier lookup also had.
    The scheduler uses it to find where prompts fork.
    """
    speeds: dict[Tier, float] = {}
    """The read throughput of each lower tier, in bytes per second."""
    error: Reason | None = msgspec.field(name="trouble", default=None)
    """Why a tier could not be queried. A page that seems absent may then exist."""
    layouts: list[bytes] = []
    """The layouts of other engines in which some of these pages were written."""
    layout_indices: bytes = msgspec.field(name="written_as", default=b"")
    """One byte for each entry of `prefix` and then of `checkpoints`, which says in which layout
    that page was saved. 0 means the requesting engine's own layout, and n means `layouts[n - 1]`.
    This field is empty if `layouts` is empty.
    """
    incompatible_layouts: list[LayoutCompatKey] = msgspec.field(
        name="strangers", default_factory=list
    )
    """The layouts of engines that serve the same model, and whose pages this one cannot read."""
    epoch: int = 0
    """The namespace's epoch. A request with another epoch finds nothing, and must be resent."""
    mode: Mode = Mode.ON
    queued_bytes: dict[Tier, list[Count]] = {}
    """For each lower tier, how many bytes each of the loads that it is serving has yet to get."""
    max_fetch_bytes: Count | None = None
    """The size of the largest page from a lower tier for which the node can make room in its
    memory, or None if the node has not checked.
    """
    no_room_reason: Reason = Reason.POOL_FULL
    """The miss reason for a page that is larger than `max_fetch_bytes`."""

    def can_fetch(self, page_bytes: int) -> bool:
        """Return whether the node can make room for a page of this size from a lower tier."""
        return self.max_fetch_bytes is None or page_bytes <= self.max_fetch_bytes

    def within(self, farthest: Tier) -> "LookupResult":
        """Return a result whose `prefix` and `checkpoints` have a 1 for each page that was found in
        the tier `farthest` or in a nearer one, and a 0 for every other page.
        """
        if not self.speeds:
            return self
        table = (b"\0" + b"\1" * farthest).ljust(256, b"\0")
        return LookupResult(
            prefix=self.prefix.translate(table), checkpoints=self.checkpoints.translate(table)
        )
