"""Which pages are pinned: those that some pin names, as far as the bounds allow."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from ascend_store.core.pages import KEY_BYTES, Origin
from ascend_store.node.index import NONE, Rows, split, unpack
from ascend_store.node.shapes import salted
from ascend_store.node.shelf import SLICE_PAGES, Shelf
from ascend_store.v1 import admin_pb2 as pb


class Pinning:
    """Half of the memory is never pinned. Over a bound, pins keep the start of their prompts."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._pins: dict[str, bytes] = {}
        self._named: Counter[bytes] = Counter()
        self._changes: list[Iterator[bool]] = []
        """Work in slices, in its order."""
        self._is_short = False
        """A named page may have found no room under the bounds."""
        self._needs_review = False
        shelf.rules.listeners.append(self._follow)

    @property
    def has_more(self) -> bool:
        return bool(self._changes) or self._needs_review

    def set(self, pin_id: str, origin_keys: Mapping[Origin, bytes]) -> None:
        keys, before = b"".join(origin_keys.values()), self._pins.pop(pin_id, b"")
        if keys:
            self._pins[pin_id] = keys
        if keys != before:
            self._changes.append(self._replace(before, keys))
            self.advance()

    def advance(self) -> None:
        """One slice."""
        if self._needs_review and not self._changes:
            self._needs_review = False
            self._changes.append(self._review())
        if self._changes and not next(self._changes[0], False):
            del self._changes[0]

    def arrived(self, rows: Rows) -> None:
        if self._named:
            self._settle(rows)

    def fill_up(self) -> None:
        """Pinned pages have gone, so others may fit."""
        self._needs_review |= self._is_short

    def _replace(self, before: bytes, keys: bytes) -> Iterator[bool]:
        steps = [(part, +1) for part in _slices(keys)] + [(part, -1) for part in _slices(before)]
        effort = 0
        for part, sign in steps:
            if effort >= 2 * SLICE_PAGES:
                effort = 0
                yield True
            for key in split(part):
                self._named[key] += sign
                if not self._named[key]:
                    del self._named[key]
            self._settle(rows_of(self._shelf, part))
            effort += len(part) // KEY_BYTES
        if before:
            self.fill_up()

    def _review(self) -> Iterator[bool]:
        """Let go from the newest pin's end, and then take from the oldest one's start."""
        self._is_short, pins = False, list(self._pins.values())
        for step in (-1, 1):
            for keys in pins[::step]:
                for part in _slices(keys)[::step]:
                    self._settle(rows_of(self._shelf, part)[::step], may_pin=step > 0)
                    yield True

    def _settle(self, rows: Rows, may_pin: bool = True) -> None:
        shelf, max_bytes = self._shelf, cache(self._shelf.tenants.max_pinned_bytes)
        for run, lot in shelf.runs(rows):
            tenant, keys = lot.tenant, split(shelf.keys(run, lot).tobytes())
            for row, key in zip(run.tolist(), keys, strict=True):
                room = min(
                    max_bytes(tenant.name) - tenant.pinned_bytes,
                    shelf.capacity_bytes // 2 - shelf.pinned_bytes,
                )
                if not shelf.index.ranked_by.item(row):
                    if key not in self._named or (room < 0 and not may_pin):
                        shelf.unpin(row)
                elif key in self._named and may_pin:
                    if room >= lot.size_bytes:
                        shelf.pin(row)
                    else:
                        self._is_short = True

    def _follow(self, rule: pb.Rule) -> None:
        self._needs_review |= rule.name.startswith("quota/") and bool(self._pins)


def rows_of(shelf: Shelf, packed: bytes) -> Rows:
    """Of the present pages that have these keys, be they whole or this node's part."""
    keys = unpack(packed)
    parts = {lot.shape for lot in shelf.lots.parts}
    forms = {form.tobytes(): form for form in (keys, *(salted(keys, shape) for shape in parts))}
    rows = np.concatenate([shelf.index.find(form) for form in forms.values()])
    rows = rows[(rows != NONE) & shelf.index.whole[rows]]
    return np.fromiter(dict.fromkeys(rows.tolist()), np.int32)


def _slices(keys: bytes) -> list[bytes]:
    step = SLICE_PAGES * KEY_BYTES
    return [keys[at : at + step] for at in range(0, len(keys), step)]
