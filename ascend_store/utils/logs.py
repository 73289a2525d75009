"""Sets up a node's log, as plain text or JSON lines, and rate-limits all of our loggers."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

BURST = 30
INTERVAL_S = 60.0


@dataclass
class _TokenBucket:
    tokens: float
    filled_at: float
    num_dropped: int = 0


class RateLimit(logging.Filter):
    """Limits each call site to a burst of `BURST` warnings, and then one per `INTERVAL_S`.

    A lasting fault or a faulty client could otherwise fill the disk, and bury every other line.
    Lines are told apart by where they are logged, since a client may choose their text. A record
    with `extra={"is_audit": True}` always passes.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._buckets: dict[tuple[str, int], _TokenBucket] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        # There is no lock, which a fork could leave held. A race costs a line more or less.
        if record.levelno < logging.WARNING or getattr(record, "is_audit", False):
            return True
        now, call_site = self._clock(), (record.pathname, record.lineno)
        bucket = self._buckets.setdefault(call_site, _TokenBucket(BURST, now))
        bucket.tokens = min(BURST, bucket.tokens + (now - bucket.filled_at) / INTERVAL_S)
        bucket.filled_at = now
        if bucket.tokens < 1:
            bucket.num_dropped += 1
            return False
        bucket.tokens -= 1
        if bucket.num_dropped:
            record.msg = f"{record.msg} ({bucket.num_dropped} similar lines were left out)"
            bucket.num_dropped = 0
        return True

    def reset(self) -> None:
        self._buckets.clear()


rate_limit = RateLimit()


def limit_own_loggers() -> None:
    """Add the rate limit filter to the logger of each of our modules, imported yet or not.

    Each logger needs the filter itself, because a logger does not inherit its parent's filters, and
    in an engine's process the handlers belong to the engine.
    """
    package = Path(__file__).parents[1]
    for path in package.rglob("*.py"):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        logging.getLogger(name.removesuffix(".__init__")).addFilter(rate_limit)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        created = datetime.fromtimestamp(record.created, timezone.utc)
        entry = {
            "time": created.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def _limit_other_loggers(record: logging.LogRecord) -> bool:
    """Apply the rate limit to the libraries in the node's processes, such as asyncio and gRPC."""
    return rate_limit in logging.getLogger(record.name).filters or rate_limit.filter(record)


def start(log_format: str) -> None:
    """Send this process's log to stderr in the given format.

    In JSON, the items of a record's `extra={"fields": ...}` become keys of its object.
    """
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else plain)
    limit_own_loggers()
    handler.addFilter(_limit_other_loggers)
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.captureWarnings(True)
