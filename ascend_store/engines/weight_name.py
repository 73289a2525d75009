"""What the engine's live weights are called in its namespace."""

import secrets


class WeightName:
    """At first a checkpoint's fingerprint. Weights that nobody vouches for get a private name.

    A sample of the live weights, taken when the name was given, tells whether it still holds.
    """

    def __init__(self, checkpoint_id: str | None) -> None:
        self.name = checkpoint_id or _private()
        self.needs_check = True
        self._vouched: tuple[str, str] | None = None  # a sample, and the name that goes with it
        self._version: str | None = None
        self._last_sample: str | None = None

    @property
    def is_private(self) -> bool:
        return self.name.startswith("private ")

    def replace(self) -> None:
        """The weights were updated, or the user has disowned their pages."""
        self.name, self.needs_check = _private(), True
        self._vouched = self._version = None

    def set_version(self, version: str) -> None:
        self._version, self.needs_check = version, True

    def check(self, sample: str) -> bool:
        """Settle the name. True if the weights are not those of the last check."""
        changed = self._last_sample not in (None, sample)
        if self._version is not None:
            # Two trainings both have a version "1", so the name alone is not enough.
            self._vouched = (sample, f"version {self._version} {sample}")
        self._vouched = self._vouched or (sample, self.name)
        if sample == self._vouched[0]:
            self.name = self._vouched[1]
        elif changed:
            self.name = _private()
        self.needs_check, self._version, self._last_sample = False, None, sample
        return changed


def _private() -> str:
    return f"private {secrets.token_hex(16)}"
