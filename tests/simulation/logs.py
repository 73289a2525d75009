"""Copies the product's log into the trace, and fails a run that logs a crash."""

import logging
from contextlib import ExitStack, contextmanager

from ascend_store.utils.logs import rate_limit
from tests.simulation.blocks import DeviceError
from tests.simulation.kernel import Violation, kernel


class _TraceHandler(logging.Handler):
    def emit(self, record):
        if record.exc_info and not isinstance(error := record.exc_info[1], DeviceError):
            raise Violation("crash", record.getMessage()) from error
        if record.msg.startswith("refusing process"):
            raise Violation("crash", record.getMessage())
        kernel.note("log:", record.getMessage())


@contextmanager
def logging_to_trace():
    """Send every line of the product's log to the trace, and nowhere else.

    The rate limit is taken off meanwhile, since it depends on real time and on earlier runs.
    """
    package = logging.getLogger("ascend_store")
    with ExitStack() as stack:
        for logger in list(package.manager.loggerDict.values()):
            if rate_limit in getattr(logger, "filters", ()):
                logger.removeFilter(rate_limit)
                stack.callback(logger.addFilter, rate_limit)
        before = package.handlers, package.propagate
        package.handlers, package.propagate = [_TraceHandler()], False
        try:
            yield
        finally:
            package.handlers, package.propagate = before
