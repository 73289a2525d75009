"""Maps SGLang's keys for a page to the keys under which the pool stores it."""

from collections.abc import Sequence

from ascend_store.core.reasons import PoolError, Reason

_MAX_PAGES = 1 << 17
"""A `PageKeys` table remembers at least this many of the most recent pages, and at most twice as
many.
"""


class PageKeys:
    """A table from SGLang's page keys to the pool's keys, for one generation of requests.

    A tag in a request's `extra_key` changes all its keys (see `generations`). Other servers and the
    admin API do not know the tag, so the pool uses the keys that the request would have had without
    it. The scheduler's thread adds to the table, and SGLang's storage threads read it.
    """

    def __init__(self, is_tagged: bool) -> None:
        """Create an empty table from SGLang's page keys to the pool's keys.

        `is_tagged` says whether the requests that use the table have a tag in their `extra_key`,
        which changes SGLang's keys. If so, a key with no entry cannot use the pool. If not, such a
        key is used unchanged.
        """
        self._is_tagged = is_tagged
        self._newer: dict[str, str] = {}
        self._older: dict[str, str] = {}

    def alias(self, sglang_keys: Sequence[str], pool_keys: Sequence[str]) -> None:
        """Record the pool's key for each of SGLang's keys."""
        if len(self._newer) > _MAX_PAGES:
            self._older, self._newer = self._newer, {}
        self._newer.update(zip(sglang_keys, pool_keys, strict=True))

    def exclude(self, sglang_keys: Sequence[str]) -> None:
        """Prevent these pages from being loaded or saved."""
        self.alias(sglang_keys, [""] * len(sglang_keys))

    def translate(self, sglang_keys: Sequence[str]) -> list[str]:
        """Return the pool's keys. Raise `PoolError` if any of the pages must not use the pool."""
        newer, older = self._newer, self._older
        if not (self._is_tagged or newer):
            return list(sglang_keys)
        keys = []
        for sglang_key in sglang_keys:
            key = newer.get(sglang_key, older.get(sglang_key))
            if key == "":
                raise PoolError(Reason.BYPASSED)
            if key is None and self._is_tagged:
                raise PoolError(Reason.INVALIDATED)
            keys.append(key or sglang_key)
        return keys
