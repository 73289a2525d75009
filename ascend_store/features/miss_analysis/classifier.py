"""Why the pages that a lookup did not find are absent.

It is judged at the lookup, since the request's own save soon covers the traces.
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

Spans = tuple[tuple[int, MissCause], ...]
"""Each cause holds from the end of the one before, up to this token."""

_FATES = {Reason.EVICTED, Reason.EXPIRED, Reason.INVALIDATED, Reason.OVER_QUOTA, Reason.CORRUPT}
_FATES |= {Reason.SHARD_MISSING, Reason.SAVE_SHED, Reason.DECLINED}
"""Any other is why a save was shed."""
_EVICTED = REASONS.index(Reason.EVICTED)
_MAX_SPANS = 64
_MAX_ELSEWHERE = 4
"""Of each kind: earlier epochs, other layouts and near misses. Each costs a pass of the index."""
_MAX_SURROUNDINGS = 256


class _Elsewhere(NamedTuple):
    """Other keys, under which the same tokens may be stored."""

    masks: Keys
    """Ours XOR these are theirs: for a prefix page, and for a checkpoint."""
    cause: MissCause


class _Surroundings(NamedTuple):
    elsewhere: Sequence[_Elsewhere] = ()
    suspects: Sequence[NearMiss] = ()
    """Near misses in use, whose pages this node's index cannot rule out."""
    layouts: frozenset[str] = frozenset()
    """The near misses that differ only in layout."""
    sees_all_layouts: bool = False


class MissClassification(NamedTuple):
    pages: Spans = ()
    checkpoints: Spans = ()
    around: _Surroundings = _Surroundings()

    def split(self, reason: Reason, start: int, stop: int) -> Iterator[tuple[MissCause, int]]:
        """The tokens that an engine missed for this reason, in order, by what the node knows."""
        spans = self.pages if reason in UNEXPLAINED else ()
        for end, cause in self.checkpoints if reason is Reason.NO_CHECKPOINT else spans:
            if start < (end := min(end, stop)):
                is_layout = cause.near_miss and cause.near_miss.namespace in self.around.layouts
                if is_layout and reason in UNEXPLAINED - {Reason.NOT_STORED}:
                    cause = cause._replace(reason=reason)
                yield cause, end - start
                start = end
        if start < stop:
            yield self._otherwise(reason), stop - start

    def _otherwise(self, reason: Reason) -> MissCause:
        if reason not in UNEXPLAINED:
            return MissCause(reason)
        suspects = self.around.suspects
        if reason is Reason.NOT_STORED or self.around.sees_all_layouts:
            suspect = next(iter(suspects), None)
            return MissCause(Reason.NOT_STORED, near_miss=suspect, is_guess=bool(suspect))
        suspect = next((s for s in suspects if s.namespace in self.around.layouts), None)
        return MissCause(reason, near_miss=suspect, is_guess=True)


class MissClassifier(NodeObserver):
    """Finds the causes of a lookup's misses. It must observe the node, to follow invalidations."""

    def __init__(
        self, memory: MemoryTier, reasons: EvictionReasonTable, has_lower_tiers: bool
    ) -> None:
        self._memory, self._rules = memory, memory.rules
        self._reasons, self._has_lower_tiers = reasons, has_lower_tiers
        self._epochs: dict[str, list[int]] = {}
        self._surroundings: dict[object, _Surroundings] = {}

    def classify(
        self, profile: NamespaceInfo, lookup: wire.LookupRequest, found: wire.LookupResult
    ) -> MissClassification:
        key = (
            profile.id,
            lookup.layout_entry.compat_key,
            lookup.adapter,
            found.epoch,
            *found.incompatible_layouts,
        )
        if (around := self._surroundings.get(key)) is None:
            if len(self._surroundings) >= _MAX_SURROUNDINGS:
                self._surroundings.clear()
            around = self._surroundings[key] = self._survey(profile, lookup, found)
        step = profile.spec.alignment
        reach = _end(found.prefix) if lookup.has_prefix else len(found.checkpoints)
        checkpoints = self._checkpoints(lookup, found.checkpoints[:reach], around, step)
        pages = self._pages(lookup, found, around, step) if lookup.has_prefix else checkpoints
        return MissClassification(pages, checkpoints, around)

    def _pages(
        self, lookup: wire.LookupRequest, found: wire.LookupResult, around: _Surroundings, step: int
    ) -> Spans:
        keys, keys_per_page = unpack(lookup.prefix), lookup.keys_per_page
        if 0 not in found.prefix[keys_per_page - 1 :: keys_per_page] + found.prefix[-1:]:
            return ()
        is_present = np.frombuffer(found.prefix, np.uint8) != 0
        is_known = is_present[keys_per_page - 1 :: keys_per_page]
        asked = np.flatnonzero(~is_known) * keys_per_page + keys_per_page - 1
        inside = short_page_positions(is_known, keys_per_page, len(keys))
        asked = np.concatenate([asked, inside[~is_present[inside]]])
        codes, times = np.zeros((2, len(keys)), np.int64)
        codes[asked], times[asked] = self._trace(keys[asked], around, is_checkpoint=False)
        if not codes.any():
            return ()
        is_known = is_known | (codes[keys_per_page - 1 :: keys_per_page] != 0)
        inside = short_page_positions(is_known, keys_per_page, len(keys))
        asked = inside[~is_present[inside] & (codes[inside] == 0)]
        codes[asked], times[asked] = self._trace(keys[asked], around, is_checkpoint=False)
        *spans, (end, cause) = _spans(codes, times, around, step)
        # Pages behind a gap are of no use, and that is the gap's fault.
        return (*spans, (max(end, _end(found.prefix) * step), cause))

    def _checkpoints(
        self, lookup: wire.LookupRequest, tiers: bytes, around: _Surroundings, step: int
    ) -> Spans:
        if (first := _end(tiers)) == len(tiers):
            return ()
        keys = unpack(lookup.checkpoints)[first : len(tiers)]
        return _spans(*self._trace(keys, around, is_checkpoint=True), around, step, first)

    def _trace(
        self, keys: Keys, around: _Surroundings, is_checkpoint: bool
    ) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        """Codes are places in `REASONS`, and beyond its end in `around.elsewhere`."""
        codes, times = self._reasons.of(keys)
        for code, (masks, cause) in enumerate(around.elsewhere, len(REASONS)):
            theirs = keys ^ masks[int(is_checkpoint)]
            was_stored = self._memory.find(theirs) != NONE
            if cause.reason is Reason.INVALIDATED:
                was_stored |= self._reasons.of(theirs)[0] != 0
            elif self._has_lower_tiers:
                was_stored |= self._reasons.of(theirs)[0] == _EVICTED
            codes[was_stored & (codes == 0)] = code
        return codes, times

    def _survey(
        self, profile: NamespaceInfo, lookup: wire.LookupRequest, found: wire.LookupResult
    ) -> _Surroundings:
        def salts(namespace: NamespaceInfo, terms: LayoutCompatKey, epoch: int) -> Keys:
            scope = KeyScope(namespace, digest(terms), lookup.adapter, epoch)
            return unpack(scope.prefix + scope.checkpoint)

        def add(
            namespace: NamespaceInfo, terms: LayoutCompatKey, epoch: int, cause: MissCause
        ) -> None:
            elsewhere.append(_Elsewhere(ours ^ salts(namespace, terms, epoch), cause))

        rules, own = self._rules, lookup.layout_entry.compat_key
        ours = salts(profile, own, found.epoch)
        elsewhere: list[_Elsewhere] = []
        ended_at = found.epoch
        for epoch in reversed(self._epochs.get(profile.id, [])[:-1]):
            add(profile, own, epoch, MissCause(Reason.INVALIDATED, ended_at))
            ended_at = epoch
        seen = [
            each for each in found.incompatible_layouts if each._replace(forms=own.forms) == own
        ]
        del seen[_MAX_ELSEWHERE:]
        for terms in seen:
            add(profile, terms, found.epoch, MissCause(Reason.NEEDS_SAME_TP_SIZE))
        suspects, layouts = [], set()
        for near in near_misses(profile, rules.namespaces.values())[:_MAX_ELSEWHERE]:
            other = rules.namespaces[near.namespace]
            if is_alike := hash_alike(profile, other):
                cause = MissCause(Reason.OTHER_NAMESPACE, near_miss=near)
                add(other, other.layout_entry.compat_key, rules.epoch(other.id), cause)
                seen.append(other.layout_entry.compat_key)
            if other.directory == profile.directory:
                layouts.add(other.id)
            if (self._has_lower_tiers or not is_alike) and is_in_use(rules, other.id):
                suspects.append(near)
        sees_all = not self._has_lower_tiers and set(found.incompatible_layouts) <= set(seen)
        return _Surroundings(elsewhere, suspects, frozenset(layouts), sees_all)

    def on_epoch_changed(self, namespace: str) -> None:
        epochs, epoch = self._epochs.setdefault(namespace, [0]), self._rules.epoch(namespace)
        if epoch > epochs[-1]:
            epochs[:] = [*epochs[-_MAX_ELSEWHERE:], epoch]
        self._surroundings.clear()

    def on_namespace_recorded(self, namespace: str) -> None:
        self._surroundings.clear()


def _end(tiers: bytes) -> int:
    return len(tiers.rstrip(b"\0"))


def _spans(
    codes: NDArray[np.integer],
    times: NDArray[np.integer],
    around: _Surroundings,
    step: int,
    first: int = 0,
) -> Spans:
    """A page that has left no trace shares the fate of the next that has: a chain is saved from its
    start, and the table of fates forgets.
    """
    if not len(at := np.flatnonzero(codes)):
        return ()
    starts = np.flatnonzero(np.diff(codes[at], prepend=0))[:_MAX_SPANS]
    ends = at[np.append(starts[1:], len(at)) - 1]
    spans = []
    for start, end in zip(at[starts].tolist(), ends.tolist(), strict=True):
        if (code := codes.item(start)) >= len(REASONS):
            cause = around.elsewhere[code - len(REASONS)].cause
        elif REASONS[code] in _FATES:
            cause = MissCause(REASONS[code], times.item(start))
        else:
            cause = MissCause(Reason.SAVE_SHED, times.item(start), shed_for=REASONS[code])
        spans.append(((first + end + 1) * step, cause))
    return tuple(spans)
