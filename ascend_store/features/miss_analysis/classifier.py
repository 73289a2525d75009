"""Finds out why the pages that a lookup did not find are absent.

The classifier runs right after the lookup, because the request's own save soon stores the pages and
hides the evidence. Each absent key gets a *code* for the evidence that was found:

    0                    no evidence: the page was never stored, as far as this node knows
    1 .. len(REASONS)-1  the page was lost, for the reason `REASONS[code]`
    len(REASONS) + i     the same tokens were stored under `_Neighbors.alternatives[i]`
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascend_store.core.keys import KeyScope
from ascend_store.core.namespace import NamespaceInfo, digest
from ascend_store.core.pages import LayoutCompatKey
from ascend_store.core.reasons import Reason
from ascend_store.features.miss_analysis.causes import UNEXPLAINED, MissCause
from ascend_store.features.miss_analysis.eviction_reasons import REASONS, EvictionReasonTable
from ascend_store.features.miss_analysis.similar_namespaces import (
    NearMiss,
    hash_alike,
    is_in_use,
    near_misses,
)
from ascend_store.node.memory.index import NONE, Keys, unpack
from ascend_store.node.memory.memory_tier import MemoryTier, short_page_positions
from ascend_store.node.plugins import NodeObserver
from ascend_store.protocol import wire

CauseSpans = tuple[tuple[int, MissCause], ...]
"""The causes of a prompt's misses, as (end, cause) pairs in the prompt's order. Each cause applies
to the tokens from the previous pair's `end` up to its own.
"""

_PAGE_LOSS_REASONS = {
    Reason.EVICTED,
    Reason.EXPIRED,
    Reason.INVALIDATED,
    Reason.OVER_QUOTA,
    Reason.CORRUPT,
    Reason.SHARD_MISSING,
    Reason.SAVE_SHED,
    Reason.DECLINED,
    Reason.WRITE_BUDGET,
}
"""The reasons for a page's loss that a miss reports directly. Any other reason that is recorded for
a page is why its save was dropped, and is reported as the detail of a `SAVE_SHED` miss.
"""
_EVICTED_CODE = REASONS.index(Reason.EVICTED)
_MAX_SPANS = 64
_MAX_ALTERNATIVES = 4
"""To explain a miss, the classifier looks for the same tokens under other keys. It tries at most
this many earlier epochs, this many other layouts, and this many similar namespaces.

Each one costs a pass over the page index.
"""
_MAX_CACHED_NEIGHBORS = 256


class _AlternativeKeys(NamedTuple):
    """Describes the keys that a lookup's tokens would have in an earlier epoch, in another layout
    or in a similar namespace.
    """

    masks: Keys
    """Two masks, one for prefix pages and one for checkpoints. XOR of a lookup's key with the mask
    gives the key of the same tokens in the other epoch, layout or namespace.
    """
    cause: MissCause
    """The cause to report if the tokens are found under these keys."""


class _Neighbors(NamedTuple):
    """The other places where a lookup's missed tokens may have been stored under different keys:
    earlier epochs, other layouts and similar namespaces.
    """

    alternatives: Sequence[_AlternativeKeys] = ()
    unverified: Sequence[NearMiss] = ()
    """The similar namespaces that engines are using, and that a search of this node's memory cannot
    rule out. They may have the tokens in a lower tier, or under hashes that the node cannot
    compute.
    """
    other_layouts: frozenset[str] = frozenset()
    """The ids of the similar namespaces that differ from the lookup's only in how the engine's
    ranks divide the KV cache.
    """
    searched_all_layouts: bool = False
    """Whether the search of this node's memory covers every layout that cannot share pages with the
    lookup's. If it does and finds nothing, a different layout did not cause the miss.
    """


class MissClassification(NamedTuple):
    """The causes of one lookup's absent pages and checkpoints, as far as the node knew them at the
    time of that lookup.
    """

    pages: CauseSpans = ()
    checkpoints: CauseSpans = ()
    neighbors: _Neighbors = _Neighbors()

    def split(self, reason: Reason, start: int, stop: int) -> Iterator[tuple[MissCause, int]]:
        """Refine an engine's report that the tokens from position `start` to `stop` missed for
        `reason`, using what the node knew about those tokens' pages at the lookup.

        Yield (cause, number of tokens) pairs that cover those tokens, in the prompt's order.
        """
        spans: CauseSpans = ()
        if reason is Reason.NO_CHECKPOINT:
            spans = self.checkpoints
        elif reason in UNEXPLAINED:
            spans = self.pages
        for end, cause in spans:
            if start < (end := min(end, stop)):
                is_layout = (
                    cause.near_miss and cause.near_miss.namespace in self.neighbors.other_layouts
                )
                if is_layout and reason in UNEXPLAINED - {Reason.NOT_STORED}:
                    cause = cause._replace(reason=reason)
                yield cause, end - start
                start = end
        if start < stop:
            yield self._fallback_cause(reason), stop - start

    def _fallback_cause(self, reason: Reason) -> MissCause:
        """Return the cause to report for missed tokens whose pages the node has no record of. This
        is usually the engine's own `reason`. It may add a guess that a similar namespace has the
        pages.
        """
        if reason not in UNEXPLAINED:
            return MissCause(reason)
        unverified = self.neighbors.unverified
        if reason is Reason.NOT_STORED or self.neighbors.searched_all_layouts:
            candidate = next(iter(unverified), None)
            return MissCause(Reason.NOT_STORED, near_miss=candidate, is_guess=bool(candidate))
        candidate = next(
            (s for s in unverified if s.namespace in self.neighbors.other_layouts), None
        )
        return MissCause(reason, near_miss=candidate, is_guess=True)


class MissClassifier(NodeObserver):
    """Finds out why the pages that a lookup missed are absent, for example because they were
    evicted or invalidated. It must be registered as an observer of the node, so that it learns of
    invalidations.
    """

    def __init__(
        self, memory: MemoryTier, reasons: EvictionReasonTable, has_lower_tiers: bool
    ) -> None:
        self._memory, self._rules = memory, memory.rules
        self._reasons, self._has_lower_tiers = reasons, has_lower_tiers
        self._epochs: dict[str, list[int]] = {}
        self._neighbors_cache: dict[object, _Neighbors] = {}

    def classify(
        self, info: NamespaceInfo, lookup: wire.LookupRequest, found: wire.LookupResult
    ) -> MissClassification:
        """Return the causes of the pages and checkpoints that are absent in a lookup's result."""
        cache_key = (
            info.id,
            lookup.layout_entry.compat_key,
            lookup.adapter,
            found.epoch,
            *found.incompatible_layouts,
        )
        if (neighbors := self._neighbors_cache.get(cache_key)) is None:
            if len(self._neighbors_cache) >= _MAX_CACHED_NEIGHBORS:
                self._neighbors_cache.clear()
            neighbors = self._neighbors_cache[cache_key] = self._find_neighbors(info, lookup, found)
        tokens_per_key = info.spec.alignment
        num_reachable = _present_end(found.prefix) if lookup.has_prefix else len(found.checkpoints)
        checkpoints = self._classify_checkpoints(
            lookup, found.checkpoints[:num_reachable], neighbors, tokens_per_key
        )
        pages = (
            self._classify_pages(lookup, found, neighbors, tokens_per_key)
            if lookup.has_prefix
            else checkpoints
        )
        return MissClassification(pages, checkpoints, neighbors)

    def _classify_pages(
        self,
        lookup: wire.LookupRequest,
        found: wire.LookupResult,
        neighbors: _Neighbors,
        tokens_per_key: int,
    ) -> CauseSpans:
        """Return the causes of the absent full-attention pages."""
        keys, keys_per_page = unpack(lookup.prefix), lookup.keys_per_page
        if 0 not in found.prefix[keys_per_page - 1 :: keys_per_page] + found.prefix[-1:]:
            return ()  # Every full page is present, and so is the last key.
        # First search for the absent full pages, and for short pages after each present run.
        is_present = np.frombuffer(found.prefix, np.uint8) != 0
        is_known = is_present[keys_per_page - 1 :: keys_per_page]
        absent = np.flatnonzero(~is_known) * keys_per_page + keys_per_page - 1
        short_pages = short_page_positions(is_known, keys_per_page, len(keys))
        absent = np.concatenate([absent, short_pages[~is_present[short_pages]]])
        codes, times = np.zeros((2, len(keys)), np.int64)
        codes[absent], times[absent] = self._find_evidence(
            keys[absent], neighbors, is_checkpoint=False
        )
        if not codes.any():
            return ()
        # A short page may also have followed a run of full pages that is itself lost.
        is_known = is_known | (codes[keys_per_page - 1 :: keys_per_page] != 0)
        short_pages = short_page_positions(is_known, keys_per_page, len(keys))
        absent = short_pages[~is_present[short_pages] & (codes[short_pages] == 0)]
        codes[absent], times[absent] = self._find_evidence(
            keys[absent], neighbors, is_checkpoint=False
        )
        *spans, (end, cause) = _to_spans(codes, times, neighbors, tokens_per_key)
        # Pages that are present after a gap cannot hit, so they take the cause of the gap.
        return (*spans, (max(end, _present_end(found.prefix) * tokens_per_key), cause))

    def _classify_checkpoints(
        self, lookup: wire.LookupRequest, tiers: bytes, neighbors: _Neighbors, tokens_per_key: int
    ) -> CauseSpans:
        """Return why a prompt's checkpoints are absent, for those after the last checkpoint that
        the lookup found. `tiers` has one byte for each checkpoint: the tier that has it, or 0.
        """
        if (first := _present_end(tiers)) == len(tiers):
            return ()
        keys = unpack(lookup.checkpoints)[first : len(tiers)]
        return _to_spans(
            *self._find_evidence(keys, neighbors, is_checkpoint=True),
            neighbors,
            tokens_per_key,
            first,
        )

    def _find_evidence(
        self, keys: Keys, neighbors: _Neighbors, is_checkpoint: bool
    ) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        """Find out what became of the absent pages with these keys. Return two arrays: a code for
        each key, and the Unix time at which its page was lost, or 0.

        The code is 0 if nothing is known. A code below `len(REASONS)` is the index in `REASONS` of
        why the page was lost. The code `len(REASONS) + i` means that the same tokens were stored
        under the keys of `neighbors.alternatives[i]`.
        """
        codes, times = self._reasons.of(keys)
        for code, (masks, cause) in enumerate(neighbors.alternatives, len(REASONS)):
            other_keys = keys ^ masks[int(is_checkpoint)]
            was_stored = self._memory.find(other_keys) != NONE
            if cause.reason is Reason.INVALIDATED:
                was_stored |= self._reasons.of(other_keys)[0] != 0
            elif self._has_lower_tiers:
                was_stored |= self._reasons.of(other_keys)[0] == _EVICTED_CODE
            codes[was_stored & (codes == 0)] = code
        return codes, times

    def _find_neighbors(
        self, info: NamespaceInfo, lookup: wire.LookupRequest, found: wire.LookupResult
    ) -> _Neighbors:
        """Return the other places where this lookup's tokens may have been stored under different
        keys: earlier epochs, other layouts and similar namespaces. The classifier searches them to
        explain a miss.
        """

        def salts(namespace: NamespaceInfo, compat_key: LayoutCompatKey, epoch: int) -> Keys:
            scope = KeyScope(namespace, digest(compat_key), lookup.adapter, epoch)
            return unpack(scope.prefix + scope.checkpoint)

        def add(
            namespace: NamespaceInfo, compat_key: LayoutCompatKey, epoch: int, cause: MissCause
        ) -> None:
            alternatives.append(
                _AlternativeKeys(own_salts ^ salts(namespace, compat_key, epoch), cause)
            )

        rules, own_compat_key = self._rules, lookup.layout_entry.compat_key
        own_salts = salts(info, own_compat_key, found.epoch)
        alternatives: list[_AlternativeKeys] = []
        # An epoch's number is also the time of the invalidation that began it.
        ended_at = found.epoch
        for epoch in reversed(self._epochs.get(info.id, [])[:-1]):
            add(info, own_compat_key, epoch, MissCause(Reason.INVALIDATED, ended_at))
            ended_at = epoch
        searched_layouts = [
            each
            for each in found.incompatible_layouts
            if each._replace(forms=own_compat_key.forms) == own_compat_key
        ]
        del searched_layouts[_MAX_ALTERNATIVES:]
        for compat_key in searched_layouts:
            add(info, compat_key, found.epoch, MissCause(Reason.NEEDS_SAME_TP_SIZE))
        unverified, other_layouts = [], set()
        for near_miss in near_misses(info, rules.namespaces.values())[:_MAX_ALTERNATIVES]:
            other = rules.namespaces[near_miss.namespace]
            if has_same_hashes := hash_alike(info, other):
                cause = MissCause(Reason.OTHER_NAMESPACE, near_miss=near_miss)
                add(other, other.layout_entry.compat_key, rules.epoch(other.id), cause)
                searched_layouts.append(other.layout_entry.compat_key)
            if other.directory == info.directory:
                other_layouts.add(other.id)
            if (self._has_lower_tiers or not has_same_hashes) and is_in_use(rules, other.id):
                unverified.append(near_miss)
        searched_all = not self._has_lower_tiers and set(found.incompatible_layouts) <= set(
            searched_layouts
        )
        return _Neighbors(alternatives, unverified, frozenset(other_layouts), searched_all)

    def on_epoch_changed(self, namespace: str) -> None:
        """Add a namespace's new epoch to the list of its latest ones after an invalidation. A miss
        on tokens that were stored in one of the earlier epochs can then be blamed on the
        invalidation.
        """
        epochs, epoch = self._epochs.setdefault(namespace, [0]), self._rules.epoch(namespace)
        if epoch > epochs[-1]:
            epochs[:] = [*epochs[-_MAX_ALTERNATIVES:], epoch]
        self._neighbors_cache.clear()

    def on_namespace_recorded(self, namespace: str) -> None:
        """Clear the cached lists of similar namespaces, because the namespace that was just
        recorded may belong in them.
        """
        self._neighbors_cache.clear()


def _present_end(tiers: bytes) -> int:
    """Return 1 + the index of the last key that the lookup found, or 0 if it found none. `tiers`
    has one byte for each key: the tier that has its page, or 0.
    """
    return len(tiers.rstrip(b"\0"))


def _to_spans(
    codes: NDArray[np.integer],
    times: NDArray[np.integer],
    neighbors: _Neighbors,
    tokens_per_key: int,
    first: int = 0,
) -> CauseSpans:
    """Convert the per-key results of `MissClassifier._find_evidence`, `codes` and `times`, into
    ranges of tokens that missed for the same cause. `first` is the index in the prompt of the first
    of those keys.

    A page with no evidence takes the cause of the next page that has some: a chain is saved from
    its head, so the page was once stored too, and the lossy table has forgotten it.

        codes    0 E 0 E 0 X X 0 0
        spans    |--E--| |-X-|
    """
    if not len(explained := np.flatnonzero(codes)):
        return ()
    starts = np.flatnonzero(np.diff(codes[explained], prepend=0))[:_MAX_SPANS]
    ends = explained[np.append(starts[1:], len(explained)) - 1]
    spans = []
    for start, end in zip(explained[starts].tolist(), ends.tolist(), strict=True):
        if (code := codes.item(start)) >= len(REASONS):
            cause = neighbors.alternatives[code - len(REASONS)].cause
        elif REASONS[code] in _PAGE_LOSS_REASONS:
            cause = MissCause(REASONS[code], times.item(start))
        else:
            cause = MissCause(Reason.SAVE_SHED, times.item(start), shed_for=REASONS[code])
        spans.append(((first + end + 1) * tokens_per_key, cause))
    return tuple(spans)
