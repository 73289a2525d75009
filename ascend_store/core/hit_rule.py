"""Pure functions that relate stored pages to the length of a hit.

`find_hit` returns the longest hit that the stored pages allow. `pages_for` is its inverse: it
returns the pages that a hit of a given length needs.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from ascend_store.core.lookup import LookupResult
from ascend_store.core.math import round_up
from ascend_store.core.pages import Tier
from ascend_store.core.specs import CacheSpec, Kind


class Hit(NamedTuple):
    position: int
    """The hit's length: the number of leading tokens that the engine need not compute, including
    those in its own prefix cache.
    """
    reach: int
    """The token position at which the unbroken run of stored full-attention pages ends. It exceeds
    `position` if a checkpoint is missing, or if the pages cover the prompt's last token.
    """


class PageSpan(NamedTuple):
    """A range of a prompt's tokens that stands for consecutive whole prefix pages, for one short
    prefix page, or for one state checkpoint.
    """

    start: int
    """The page boundary, in tokens, at which the first page starts."""
    stop: int
    """The position, in tokens, at which the last page ends."""
    is_checkpoint: bool = False

    def ends(self, spec: CacheSpec) -> range:
        """Return the position, in tokens, at which each page ends."""
        page = spec.page_tokens
        return range(min(self.start + page, self.stop), self.stop + 1, page)

    def entries(self, spec: CacheSpec) -> slice:
        """Return the slice that selects these pages from an array such as `LookupResult.prefix`,
        which has one entry for every `spec.alignment` tokens.
        """
        ends, step = self.ends(spec), spec.alignment
        return slice(ends.start // step - 1, self.stop // step, ends.step // step)

    def tiers(self, spec: CacheSpec, result: LookupResult) -> bytes:
        """Return the tier in which the lookup found each page."""
        found = result.checkpoints if self.is_checkpoint else result.prefix
        return found[self.entries(spec)]


def find_hit(spec: CacheSpec, result: LookupResult, num_tokens: int, num_local: int) -> Hit:
    """Return the longest hit that the stored pages allow. It ends at the last block boundary at
    which every group of layers has the KV or state that it needs to resume.

    Taking the shortest of the groups' longest hits would be wrong, because a checkpoint lets a hit
    end only at its own position, and not at an earlier one.

    `num_local` is the number of tokens that the engine's own prefix cache has, as a multiple of
    `spec.alignment`. The pool need not have the pages of those tokens. `result` must mark each page
    as 0 (absent) or 1 (found), as `LookupResult.within` does.
    """
    step, limit = spec.alignment, spec.longest_hit(num_tokens)
    reach = _prefix_reach(spec, result.prefix, num_local) if spec.has_prefix else limit
    position = min(reach, limit)
    if spec.has_checkpoints:
        stored = (result.checkpoints.rfind(1, 0, position // step) + 1) * step
        # Only a chunked group, or a window of one token, can ever resume without a checkpoint.
        if any(g.kind is Kind.STATE or (g.kind is Kind.WINDOW and g.span > 1) for g in spec.groups):
            position = stored
        while position > max(stored, num_local) and spec.needs_checkpoint(position):
            position -= step
    return Hit(max(position, num_local), reach)


def pages_for(
    spec: CacheSpec, position: int, reach: int | None = None, start: int = 0
) -> list[PageSpan]:
    """Return the pages that make a hit of `position` tokens, in the order of their tokens.

    They are at most three spans: the whole prefix pages, a short prefix page, and the checkpoint.
    With pages of 128 tokens and a hit of 288:

        token      0           128         256  288    384
                   |-----------|-----------|----|------|
        saved      [   whole   |   whole   ][short]           reach = 288, the default
        found      [   whole   |   whole   |   whole   ]      reach >= 384
        checkpoint                              ^             only if the model needs one there

    `reach` is `Hit.reach`: the page that a lookup found around the hit's end may go on beyond it.
    Prefix pages that end at or before `start`, the engine's own hit, are left out.
    """
    spans, page = [], spec.page_tokens
    if spec.has_prefix:
        first = start - start % page
        stop = position if reach is None else min(reach, round_up(position, page))
        last_whole = stop - stop % page
        if first < last_whole:
            spans.append(PageSpan(first, last_whole))
        if last_whole < stop:
            spans.append(PageSpan(last_whole, stop))
    if spec.has_checkpoints and spec.needs_checkpoint(position):
        spans.append(PageSpan(position - position % page, position, True))
    return spans


def pages_for_resume_points(spec: CacheSpec, end: int, points: Iterable[int]) -> list[PageSpan]:
    """Return the spans of the whole prefix pages up to token `end`, followed by the short page and
    the checkpoint that a hit needs in order to end at each token position in `points`.
    """
    last_whole = end - end % spec.page_tokens
    spans = [PageSpan(0, last_whole)] if spec.has_prefix and last_whole else []
    for point in points:
        spans += pages_for(spec, point, start=point)
    return spans


def split_by_layout(
    spec: CacheSpec, spans: Iterable[PageSpan], result: LookupResult
) -> Iterator[tuple[PageSpan, bytes | None]]:
    """Cut the spans wherever the writer's layout changes, and yield each part with its layout.

    The layout is None for pages that were written in the requesting engine's own layout.
    """
    for span in spans:
        if not result.layouts:
            yield span, None
            continue
        offset = len(result.prefix) if span.is_checkpoint else 0
        start = span.start
        for number, pages in groupby(result.layout_indices[offset:][span.entries(spec)]):
            stop = min(start + len(bytes(pages)) * spec.page_tokens, span.stop)
            layout = result.layouts[number - 1] if number else None
            yield PageSpan(start, stop, span.is_checkpoint), layout
            start = stop


def prefix_page_tiers(spec: CacheSpec, result: LookupResult, hit: Hit, start: int = 0) -> bytes:
    """Return the tier of each prefix page of a hit, from the page that contains token `start`."""
    spans = pages_for(spec, hit.position, hit.reach, start)
    return b"".join(span.tiers(spec, result) for span in spans if not span.is_checkpoint)


def tokens_by_tier(
    spec: CacheSpec, result: LookupResult, hit: Hit, start: int = 0
) -> dict[Tier, int]:
    """Return how many of a hit's tokens, from `start` on, come from each tier.

    A token counts for the tier of its prefix page. If the model has no prefix pages, every token
    counts for the tier of the checkpoint. A page that was not found counts as one in memory.
    """
    if hit.position <= start:
        return {}
    if not spec.has_prefix:
        tiers = b"".join(span.tiers(spec, result) for span in pages_for(spec, hit.position))
        return {Tier(max([Tier.MEMORY, *tiers])): hit.position - start}
    page = spec.page_tokens
    tiers = prefix_page_tiers(spec, result, hit, start).replace(b"\0", bytes([Tier.MEMORY]))
    tokens = {Tier(tier): tiers.count(tier) * page for tier in dict.fromkeys(tiers)}
    tokens[Tier(tiers[0])] -= start % page
    tokens[Tier(tiers[-1])] -= round_up(hit.position, page) - hit.position
    return tokens


def _prefix_reach(spec: CacheSpec, prefix: bytes, num_local: int) -> int:
    """Return the token position at which the unbroken run of stored prefix pages ends.

    The run starts at the page that contains token `num_local`, and may end with one short page.
    `prefix` has a 1 or a 0 for every `spec.alignment` tokens.
    """
    keys_per_page = spec.page_tokens // spec.alignment
    whole = prefix[keys_per_page - 1 :: keys_per_page] + b"\0"
    first = num_local // spec.page_tokens
    start = max(first, whole.find(0, first)) * keys_per_page
    short = prefix.rfind(1, start, start + keys_per_page - 1) + 1
    return max(start, short) * spec.alignment
