"""Tracks the name under which an engine's live weights appear in its namespace."""

import secrets


class WeightName:
    """The `weights` field of an engine's namespace, which follows changes of the live weights.

    The name has one of three forms:

    - The initial name, which identifies the weight files.
    - `version <version> <live digest>`, after the user has given updated weights a version.
    - `private <random>`, for weights of unknown origin. No other engine has the same name.

    A shared name is tied to the first digest of the live weights that follows it. The name applies
    for as long as later digests equal that one.
    """

    def __init__(self, initial_name: str | None) -> None:
        self.name = initial_name or _private_name()
        # (live digest, its name)
        self._verified: tuple[str, str] | None = None
        self._pending_version: str | None = None
        self._last_digest: str | None = None

    @property
    def is_private(self) -> bool:
        return self.name.startswith("private ")

    def replace(self) -> None:
        """Switch to a new private name, after a weight update or a reset of the connector."""
        self.name = _private_name()
        self._verified = self._pending_version = None

    def set_version(self, version: str) -> None:
        """Record a version that the user has given the weights. The next `check` makes it a part of
        their name.
        """
        self._pending_version = version

    def name_by_next_digest(self) -> bool:
        """Make the next `check` name the weights `version unnamed <live digest>`, and return True.

        This is for weights that may have changed before they were first hashed, so that the name of
        the weight files can no longer be trusted. If the weights have been hashed, have a pending
        version or have a private name, do nothing and return False.
        """
        if self._verified is not None or self._pending_version is not None or self.is_private:
            return False
        self._pending_version = "unnamed"
        return True

    def check(self, live_digest: str) -> bool:
        """Update the name from a new `LiveDigest`. Return whether the digest has changed."""
        changed = self._last_digest not in (None, live_digest)
        if self._pending_version is not None:
            # Two training runs can both have a version "1", so the name includes the digest.
            self._verified = (live_digest, f"version {self._pending_version} {live_digest}")
        self._verified = self._verified or (live_digest, self.name)
        if live_digest == self._verified[0]:
            self.name = self._verified[1]
        elif changed:
            self.name = _private_name()
        self._pending_version, self._last_digest = None, live_digest
        return changed


def _private_name() -> str:
    return f"private {secrets.token_hex(16)}"
