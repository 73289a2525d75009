"""Maps SGLang's keys for a page to the keys under which the pool stores it."""

from collections.abc import Sequence

from ascend_store.core.reasons import PoolError, Reason

_MAX_PAGES = 1 << 17
"""A table remembers at least so many of the latest pages, and at most twice as many."""


class PageKeys:
    """The scheduler's thread adds to this table, and SGLang's storage threads read it.

    A tag in a request's `extra_key` changes all its keys. Other servers and the admin API know
    nothing of the tag, so the pool uses the keys that the request would have had without it.
    """

    def __init__(self, is_tagged: bool) -> None:
        """Unless `is_tagged`, a key that the table lacks is the pool's as it is."""
        self._is_tagged = is_tagged
        self._newer: dict[str, str] = {}
        self._older: dict[str, str] = {}

    def alias(self, own_keys: Sequence[str], pool_keys: Sequence[str]) -> None:
        if len(self._newer) > _MAX_PAGES:
            self._older, self._newer = self._newer, {}
        self._newer.update(zip(own_keys, pool_keys, strict=True))

    def withhold(self, own_keys: Sequence[str]) -> None:
        """Keep these pages from being loaded or saved."""
        self.alias(own_keys, [""] * len(own_keys))

    def translate(self, own_keys: Sequence[str]) -> list[str]:
        """Return the pool's keys. Raises `PoolError` if any of the pages must not use the pool."""
        newer, older = self._newer, self._older
        if not (self._is_tagged or newer):
            return list(own_keys)
        keys = []
        for own in own_keys:
            key = newer.get(own, older.get(own))
            if key == "":
                raise PoolError(Reason.BYPASSED)
            if key is None and self._is_tagged:
                raise PoolError(Reason.INVALIDATED)
            keys.append(key or own)
        return keys
