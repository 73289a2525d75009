"""What the engine's live weights are called in its namespace."""

import secrets


class WeightName:
    """At first a checkpoint's digest. Weights that nobody vouches for get a private name.

    A digest of the live weights, taken when the name was given, tells whether it still holds.
    """

    def __init__(self, checkpoint_id: str | None) -> None:
        self.name = checkpoint_id or _private()
        self._vouched: tuple[str, str] | None = None  # a live digest, and its name
        self._version: str | None = None
        self._last_digest: str | None = None

    @property
    def is_private(self) -> bool:
        return self.name.startswith("private ")

    def replace(self) -> None:
        """The weights were updated, or the user has disowned their pages."""
        self.name = _private()
        self._vouched = self._version = None

    def set_version(self, version: str) -> None:
        self._version = version

    def name_by_next_digest(self) -> bool:
        """Give up a checkpoint's name that no digest backs yet. Return whether there was one."""
        if self._vouched is not None or self._version is not None or self.is_private:
            return False
        self._version = "unnamed"
        return True

    def check(self, live: str) -> bool:
        """Settle the name by a `LiveDigest`. Return whether it differs from the last check's."""
        changed = self._last_digest not in (None, live)
        if self._version is not None:
            # Two trainings both have a version "1", so the name alone is not enough.
            self._vouched = (live, f"version {self._version} {live}")
        self._vouched = self._vouched or (live, self.name)
        if live == self._vouched[0]:
            self.name = self._vouched[1]
        elif changed:
            self.name = _private()
        self._version, self._last_digest = None, live
        return changed


def _private() -> str:
    return f"private {secrets.token_hex(16)}"
