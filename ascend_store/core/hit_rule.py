"""How long a hit the pool's pages make."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ascend_store.core.pages import LayoutCompatKey, Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.core.specs import CacheSpec, Kind


class LookupResult(NamedTuple):
    """What the pool holds of one chain. Byte i is for a page that ends at (i + 1) * alignment:
    the nearest `Tier` that has it, or 0.
    """

    prefix: bytes = b""
    """Whole prefix pages at multiples of `page_tokens`, and short ones in between."""
    checkpoints: bytes = b""
    num_seen: int = 0
    """How many of these positions an earlier lookup shared with this one. Only a hint."""
    speeds: Mapping[Tier, float] = {}
    """For each tier below the memory, the bytes a second that it gives."""
    trouble: Reason | None = None
    """Why a tier could not be asked. What seems absent may be there."""
    layouts: Sequence[bytes] = ()
    """Those of other engines, in which some of these pages are."""
    written_as: bytes = b""
    """For `prefix` and then `checkpoints`: 0 for the engine's own layout, or 1 + its place in
    `layouts`. Empty if those are."""
    strangers: Sequence[LayoutCompatKey] = ()
    """Of engines that use the pool with the same model, and whose pages this one cannot read."""
    epoch: int = 0
    """The namespace's. If the question had another, nothing is present: ask again with this."""
    mode: Mode = Mode.ON

    def within(self, farthest: Tier) -> "LookupResult":
        """With a 1 for each page in that tier or a nearer one."""
        if not self.speeds:
            return self
        table = (b"\0" + b"\1" * farthest).ljust(256, b"\0")
        return LookupResult(self.prefix.translate(table), self.checkpoints.translate(table))


class Hit(NamedTuple):
    position: int
    """The tokens that need no computing, the engine's own hit included."""
    reach: int
    """Where the unbroken run of prefix pages ends. It may lie beyond the hit, and the prompt."""


def find_hit(spec: CacheSpec, presence: LookupResult, num_tokens: int, num_local: int) -> Hit:
    """The last aligned position at which every group has what it needs to resume.

    This is not the least of the groups' own hits: a checkpoint serves its own position and no
    other. `num_local` is the engine's own hit, aligned, and pages below it need not exist.
    `presence` is `within` some tier.
    """
    step, limit = spec.alignment, spec.longest_hit(num_tokens)
    reach = _prefix_reach(spec, presence.prefix, num_local) if spec.has_prefix else limit
    position = min(reach, limit)
    if spec.has_checkpoints:
        stored = (presence.checkpoints.rfind(1, 0, position // step) + 1) * step
        # Only a chunked group, or a window of one token, ever resumes from nothing.
        if any(g.kind is Kind.STATE or (g.kind is Kind.WINDOW and g.span > 1) for g in spec.groups):
            position = stored
        while position > max(stored, num_local) and spec.needs_checkpoint(position):
            position -= step
    return Hit(max(position, num_local), reach)


def _prefix_reach(spec: CacheSpec, prefix: bytes, num_local: int) -> int:
    per_page = spec.page_tokens // spec.alignment
    whole = prefix[per_page - 1 :: per_page] + b"\0"
    first = num_local // spec.page_tokens
    start = max(first, whole.find(0, first)) * per_page
    short = prefix.rfind(1, start, start + per_page - 1) + 1
    return max(start, short) * spec.alignment
