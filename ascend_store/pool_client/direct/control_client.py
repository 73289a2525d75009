"""A direct rank's line to its node. No page goes over it.

The rank says how it is and what it has counted. It hears the greatest ages, and runs errands
in the backend for a node whose own client can move no data.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from math import inf

from ascend_store.core.errors import StoreError
from ascend_store.ipc import socket_dir
from ascend_store.pool_client import embedded_node
from ascend_store.pool_client.connection import Connection
from ascend_store.pool_client.lookup_client import RETRY_AFTER_REFUSAL_S
from ascend_store.pool_client.startup_check import meet_node
from ascend_store.protocol import wire
from ascend_store.settings import Settings

logger = logging.getLogger(__name__)

_INTERVAL_S = 0.1
_RESTART_INTERVAL_S = 15.0


class _Line(Connection):
    def __init__(self, settings: Settings) -> None:
        self.errands: deque[wire.ProxyRequest] = deque()
        self.ages: wire.TtlUpdate | None = None
        self.said: wire.DirectRankStatus | None = None
        super().__init__(settings.dir, settings.transfer_timeout)

    def _file(self, reply: wire.Reply) -> None:
        if isinstance(reply, wire.ProxyRequest):
            self.errands.append(reply)
        elif isinstance(reply, wire.TtlUpdate):
            self.ages = reply
        else:
            super()._file(reply)


class ControlClient:
    """`report` gives the rank's state and its counts since the start."""

    def __init__(
        self,
        settings: Settings,
        num_local_ranks: int,
        report: Callable[[], tuple[wire.DirectRankStatus, Counter[str]]],
        run: Callable[[wire.ProxyRequest], wire.ProxyReply],
    ) -> None:
        self._settings, self._num_local_ranks = settings, num_local_ranks
        self._report, self._run_errand = report, run
        self._ages = wire.TtlUpdate(max_age_s={})
        self._reported: Counter[str] = Counter()
        self._is_known, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="ascend-store-node", daemon=True)
        if embedded_node.is_allowed(settings) and not (settings.dir / socket_dir.SOCKET).exists():
            embedded_node.check(settings)

    @property
    def is_closed(self) -> bool:
        return self._closing.is_set()

    def max_age_s(self, namespace: str) -> float:
        """Return the age beyond which a page must not be loaded, as a node last said."""
        limits, valid_since = self._ages.max_age_s, self._ages.valid_since.get(namespace, -inf)
        return min(limits.get(namespace, limits.get("", inf)), time.time() - valid_since)

    def start(self) -> None:
        if line := self._connect():
            line.close()
        is_coming = line or self._start_node()
        self._thread.start()
        if is_coming and not self._is_known.wait(embedded_node.START_TIMEOUT_S):
            logger.warning("no node answers: see %s", self._settings.dir / socket_dir.LOG)
        else:
            meet_node(self._settings, self._num_local_ranks)

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(self._settings.transfer_timeout)

    def _run(self) -> None:
        restart_at = time.monotonic() + _RESTART_INTERVAL_S
        while not self.is_closed:
            if (line := self._connect()) is not None:
                self._serve(line)
                line.close()
                restart_at = 0.0
                if line.refusal:  # the scheduler's half says why
                    self._is_known.set()
                    self._closing.wait(RETRY_AFTER_REFUSAL_S)
            # Only a rank that is at work replaces a node, so that one can be stopped.
            elif time.monotonic() > restart_at and self._report()[1] - self._reported:
                restart_at = time.monotonic() + _RESTART_INTERVAL_S
                self._start_node()
            self._closing.wait(_INTERVAL_S)

    def _start_node(self) -> bool:
        return embedded_node.start(
            self._settings, self._num_local_ranks, embedded_node.START_TIMEOUT_S
        )

    def _connect(self) -> _Line | None:
        with suppress(OSError, StoreError):
            return _Line(self._settings)
        return None

    def _serve(self, line: _Line) -> None:
        is_last = False
        while not line.ended and not is_last:
            is_last = self.is_closed
            rank, counts = self._report()
            if not line.channel.backlog:
                if news := counts - self._reported:
                    line.channel.send(wire.StatsReport(counts=dict(news)))
                if rank != line.said:
                    line.channel.send(rank)
                self._reported, line.said = counts, rank
            line.wait(0 if is_last else _INTERVAL_S)
            line.pump()
            if line.ages is not None:
                self._ages = line.ages
                self._is_known.set()
            while line.errands:
                line.channel.send(self._run_errand(line.errands.popleft()))
