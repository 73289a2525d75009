"""Logs why a lower tier does not store pages."""

import logging


class RefusalLog:
    """Holds the latest reason for a refused put, and logs each different reason only once.

    A full store alternates between accepting and refusing pages. An `OutageLog`, which logs every
    change, would flood the log.
    """

    def __init__(self, name: str, logger: logging.Logger) -> None:
        self._name = name
        self._logger = logger
        self._logged: set[str] = set()
        self.error = ""
        """Why the tier refuses pages. It is empty once the tier has stored a page again."""

    def record(self, error: str) -> None:
        """Record the result of a put. An empty `error` means that it stored a page."""
        self.error = error
        if error and error not in self._logged:
            self._logged.add(error)
            self._logger.warning("%s refuses writes: %s", self._name, error, stacklevel=2)
