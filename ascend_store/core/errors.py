"""Errors that users see. Each message is one line that names the cause."""


class StoreError(Exception):
    """The base of the errors that this package reports to its users."""


class SettingsError(StoreError, ValueError):
    """A setting is unknown or has a bad value."""


class UnsupportedError(StoreError, ValueError):
    """The pool cannot store this model's cache, or these tensors, correctly."""


class UnreadableWeightsError(Exception):
    """The files of an engine's weights or code cannot be read, so they have no fingerprint."""
