"""Logs when an outage begins and ends, instead of once for each attempt that fails."""

import logging


class OutageLog:
    """Holds the current error of one component, and logs when that error changes."""

    def __init__(
        self,
        logger: logging.Logger,
        *,
        down: str,
        up: str | None = None,
        logs_each_new_error: bool = False,
    ) -> None:
        """Set the wording of the log lines.

        Args:
            logger: The logger of the module that owns the component.
            down: The start of the warning. A space and the error follow it.
            up: The line for the end of an outage, or None if the end is not logged.
            logs_each_new_error: Whether to warn again when the error changes during an outage.
        """
        self._logger = logger
        self._down = down
        self._up = up
        self._logs_each_new_error = logs_each_new_error
        self.error = ""
        """The latest error. It is empty while the component works."""

    def record(self, error: str) -> None:
        """Record the result of an attempt. An empty `error` means that the component works."""
        previous, self.error = self.error, error
        if error == previous:
            return
        # With `stacklevel`, the log's rate limit counts each caller's lines separately.
        if not error:
            if self._up is not None:
                self._logger.info("%s", self._up, stacklevel=2)
        elif not previous or self._logs_each_new_error:
            self._logger.warning("%s %s", self._down, error, stacklevel=2)
