"""The connection from a direct-transfer rank to its node. It carries no pages.

The rank reports its status and its counters, and receives each namespace's maximum page age. If the
backend needs a device, which the node lacks, the rank also runs backend operations on the node's
behalf. Those are the *proxy requests*.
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
from ascend_store.pool_client.startup_check import check_node
from ascend_store.protocol import wire
from ascend_store.settings import Settings

logger = logging.getLogger(__name__)

_INTERVAL_S = 0.1
_RESTART_INTERVAL_S = 15.0


class _ControlConnection(Connection):
    """A `Connection` that also collects the messages that only a direct-transfer rank receives:
    proxy requests and the maximum ages of pages.
    """

    def __init__(self, settings: Settings) -> None:
        self.proxy_requests: deque[wire.ProxyRequest] = deque()
        self.max_ages: wire.MaxAgeUpdate | None = None
        self.sent_status: wire.DirectRankStatus | None = None
        super().__init__(settings.dir, settings.transfer_timeout)

    def _on_reply(self, reply: wire.Reply) -> None:
        if isinstance(reply, wire.ProxyRequest):
            self.proxy_requests.append(reply)
        elif isinstance(reply, wire.MaxAgeUpdate):
            self.max_ages = reply
        else:
            super()._on_reply(reply)


class ControlClient:
    """Maintains a direct-transfer rank's connection to its node, on a background thread. It
    restarts an embedded node that has exited.
    """

    def __init__(
        self,
        settings: Settings,
        num_local_ranks: int,
        report: Callable[[], tuple[wire.DirectRankStatus, Counter[str]]],
        run: Callable[[wire.ProxyRequest], wire.ProxyReply],
    ) -> None:
        """Create the client, without connecting.

        `report` returns the rank's status and its counts since the start. `run` carries out a proxy
        request.
        """
        self._settings, self._num_local_ranks = settings, num_local_ranks
        self._report, self._run_proxy_request = report, run
        self._max_ages = wire.MaxAgeUpdate(max_age_s={})
        self._reported: Counter[str] = Counter()
        self._has_answer, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="ascend-store-node", daemon=True)
        if embedded_node.is_allowed(settings) and not (settings.dir / socket_dir.SOCKET).exists():
            embedded_node.check(settings)

    @property
    def is_closed(self) -> bool:
        return self._closing.is_set()

    def max_age_s(self, namespace: str) -> float:
        """Return the age, in seconds, beyond which a page of this namespace must not be loaded, or
        infinity if there is no limit. It is the namespace's maximum age or the time since its pages
        became valid, whichever is less, as the node last reported them.
        """
        limits, valid_since = (
            self._max_ages.max_age_s,
            self._max_ages.valid_since.get(namespace, -inf),
        )
        return min(limits.get(namespace, limits.get("", inf)), time.time() - valid_since)

    def start(self) -> None:
        """Start the background thread. If a node is running or starting, wait for its first
        message.
        """
        if connection := self._connect():
            connection.close()
        expects_node = connection or self._start_node()
        self._thread.start()
        if expects_node and not self._has_answer.wait(embedded_node.START_TIMEOUT_S):
            logger.warning("no node answers: see %s", self._settings.dir / socket_dir.LOG)
        else:
            check_node(self._settings, self._num_local_ranks)

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(self._settings.transfer_timeout)

    def _run(self) -> None:
        restart_at = time.monotonic() + _RESTART_INTERVAL_S
        while not self.is_closed:
            if (connection := self._connect()) is not None:
                self._serve(connection)
                connection.close()
                restart_at = 0.0
                if connection.refusal:  # The lookup client logs the reason.
                    self._has_answer.set()
                    self._closing.wait(RETRY_AFTER_REFUSAL_S)
            # Only a busy rank restarts a node. Otherwise an operator could never stop one.
            elif time.monotonic() > restart_at and self._report()[1] - self._reported:
                restart_at = time.monotonic() + _RESTART_INTERVAL_S
                self._start_node()
            self._closing.wait(_INTERVAL_S)

    def _start_node(self) -> bool:
        return embedded_node.start(
            self._settings, self._num_local_ranks, embedded_node.START_TIMEOUT_S
        )

    def _connect(self) -> _ControlConnection | None:
        with suppress(OSError, StoreError):
            return _ControlConnection(self._settings)
        return None

    def _serve(self, connection: _ControlConnection) -> None:
        is_last = False
        while not connection.ended and not is_last:
            is_last = self.is_closed
            rank, counts = self._report()
            if not connection.channel.backlog:
                if new_counts := counts - self._reported:
                    connection.channel.send(wire.StatsReport(counts=dict(new_counts)))
                if rank != connection.sent_status:
                    connection.channel.send(rank)
                self._reported, connection.sent_status = counts, rank
            connection.wait(0 if is_last else _INTERVAL_S)
            connection.pump()
            if connection.max_ages is not None:
                self._max_ages = connection.max_ages
                self._has_answer.set()
            while connection.proxy_requests:
                connection.channel.send(
                    self._run_proxy_request(connection.proxy_requests.popleft())
                )
