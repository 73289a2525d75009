"""The `TransferClient` that leases pages in a node's shared memory."""

import logging
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np

from ascend_store.core.errors import StoreError
from ascend_store.core.lookup import MAX_SECONDS
from ascend_store.core.pages import PageRun, PageShape, Tier
from ascend_store.core.reasons import PoolError, Reason
from ascend_store.ipc import socket_dir
from ascend_store.ipc.peer_trust import UntrustedListenerError
from ascend_store.ipc.shared_memory import SharedMapping
from ascend_store.pool_client import embedded_node
from ascend_store.pool_client.connection import Connection
from ascend_store.pool_client.host_registration import HostRegistration
from ascend_store.pool_client.lookup_client import NODE_SHARE_OF_TIMEOUT, RETRY_AFTER_REFUSAL_S
from ascend_store.pool_client.runtime import SYSTEM_RUNTIME, ClientRuntime
from ascend_store.pool_client.startup_check import check_node, warn_of_no_effect
from ascend_store.protocol import wire
from ascend_store.protocol.clients import NO_LIMITS, HostRegistrar, Lease, LoadLimits
from ascend_store.settings import Settings, format_size
from ascend_store.utils.backoff import Backoff

logger = logging.getLogger(__name__)

_WRITE_BYTES = 256 << 20
"""The approximate limit on the size of one write lease. The node must be able to fault in that much
memory well within the transfer timeout.
"""
_REGISTERED_WRITE_BYTES = 1 << 30
"""The limit on the size of a write lease, in place of `_WRITE_BYTES`, once all of the node's memory
is registered (page-locked) with the device.

It can be larger because the node has no memory left to fault in by then. Larger leases help because
copies to registered memory are so fast that the pause between two leases matters.
"""
_MIN_RESTART_DELAY_S = 5.0
_MAX_RESTART_DELAY_S = 300.0
"""The longest backoff between attempts to start an embedded node. It is long because each attempt
stalls saves, and stalled saves keep the engine's KV blocks referenced.
"""


class _Attachment:
    """A worker's link to one node: the connection, the mapping of the node's shared memory, and a
    thread that reads the node's messages and releases everything at the end.

    The node reuses a lease's memory as soon as the socket closes. So however the attachment ends,
    the socket stays open and the memory stays mapped until the last copy has ended.
    """

    def __init__(
        self, settings: Settings, device: HostRegistrar | None, runtime: ClientRuntime
    ) -> None:
        self._runtime, self._clock = runtime, runtime.clock
        self._settings = settings
        self._device = device
        self._registration: HostRegistration | None = None
        self._connection = Connection(
            settings.dir, settings.transfer_timeout, maps_memory=True, runtime=runtime
        )
        self._changed = runtime.new_condition()
        self._mapping: SharedMapping | None = None
        self._num_leases = 0
        self._closing = False
        self._thread = runtime.new_thread(self._listen, name="ascend-store-node")
        self._thread.start()

    @property
    def ended(self) -> bool:
        return self._closing or self._connection.ended

    @property
    def refused(self) -> bool:
        return bool(self._connection.refusal)

    @property
    def is_registered(self) -> bool:
        return self._registration is not None and self._registration.is_complete

    def register_for(self, device: HostRegistrar) -> None:
        with self._changed:
            self._device = device
            self._start_registration()

    @contextmanager
    def lease(
        self,
        request: wire.ReadLeaseRequest | wire.WriteLeaseRequest,
        shape: PageShape,
        shards: Sequence[int],
    ) -> Iterator[Lease]:
        """Request a lease, yield it, and end it. Raise `PoolError` if it is not granted in time."""
        lease = None
        with self._changed:
            if self.ended:
                raise PoolError(Reason.NODE_DOWN)
            self._connection.check()
            self._connection.send_request(request)
            self._num_leases += 1
        try:
            lease = self._wait_for_grant(request, shape.payload_offsets(shards))
            yield lease
        finally:
            # This is sent after a timeout too. The node reads it next, and ends the lease.
            with self._changed:
                self._connection.forget(request.id)
                committed = lease is not None and lease.committed
                self._connection.channel.send(wire.EndLease(id=request.id, commit=committed))
                self._num_leases -= 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed, suppress(OSError):
            self._closing = True
            self._connection.channel.sock.shutdown(socket.SHUT_RD)  # This only wakes `_listen`.
        self._thread.join(self._settings.transfer_timeout)

    def _wait_for_grant(
        self, request: wire.ReadLeaseRequest | wire.WriteLeaseRequest, payload_offsets: list[int]
    ) -> Lease:
        deadline = self._clock() + self._settings.transfer_timeout
        if isinstance(request, wire.ReadLeaseRequest):
            deadline += request.queue_s
        with self._changed:
            while not isinstance(grant := self._connection.reply_to(request.id), wire.LeaseGrant):
                if self._clock() > deadline:
                    raise PoolError(Reason.NODE_LATE)
                self._changed.wait(0.02)
                self._connection.channel.flush()
        if self._mapping is None:
            raise PoolError(Reason.NODE_DOWN)
        if grant.error:
            raise PoolError(grant.error)
        offsets, start = np.frombuffer(grant.offsets, np.int64)[:, None], self._mapping.address
        return Lease(np.where(offsets == wire.SKIP, 0, offsets + start + payload_offsets))

    def _listen(self) -> None:
        """Read the node's messages until the attachment ends, and then release everything."""
        connection, populating = self._connection, False
        while not self.ended:
            connection.wait(0.001 if populating else 1.0)
            with self._changed:
                connection.pump()
                if connection.welcome is not None and self._mapping is None:
                    self._map(connection.welcome)
                    self._start_registration()
                self._changed.notify_all()
            if self._mapping is not None:
                populating = self._mapping.populate_piece(connection.ready_bytes)
        with self._changed:
            self._changed.wait_for(lambda: not self._num_leases)
            connection.close()
        if self._registration is not None:
            self._registration.close()
        if self._mapping is not None:
            self._mapping.close()

    def _start_registration(self) -> None:
        if self._device and self._mapping and self._registration is None and not self.ended:
            self._registration = HostRegistration(
                self._mapping, self._device, lambda: self._connection.ready_bytes
            )

    def _map(self, welcome: wire.Welcome) -> None:
        channel = self._connection.channel
        try:
            if channel.descriptor is None:
                raise OSError("its descriptor did not arrive")
            self._mapping = self._runtime.map_memory(channel.descriptor)
        except OSError as error:
            self._connection.refusal = f"cannot map the node's memory: {error}"
            logger.warning("serving without the pool: %s", self._connection.refusal)
            return
        channel.close_descriptor()
        logger.info(
            "attached to the %s node in %s, which has %s",
            "embedded" if welcome.embedded else "served",
            self._settings.dir,
            ", ".join([format_size(welcome.capacity_bytes), *welcome.tiers.values()]),
        )
        wanted = {Tier.DISK: self._settings.disk, Tier.BACKEND: self._settings.backend}
        for tier in wanted.keys() - welcome.tiers.keys():
            if wanted[tier]:
                warn_of_no_effect(self._settings, str(tier), "without one")


class NodeTransferClient:
    """The `TransferClient` that leases pages in the node's shared memory. It connects on demand,
    and starts an embedded node if none is running and the settings allow it.
    """

    def __init__(
        self, settings: Settings, num_local_ranks: int = 1, runtime: ClientRuntime = SYSTEM_RUNTIME
    ) -> None:
        self._runtime, self._clock = runtime, runtime.clock
        self._settings, self._num_local_ranks = settings, num_local_ranks
        self._lock = threading.Lock()
        self._attachment: _Attachment | None = None
        self._retry_at = 0.0
        self._restart_backoff = Backoff(_MIN_RESTART_DELAY_S, _MAX_RESTART_DELAY_S)
        self._device: HostRegistrar | None = None
        self._is_listener_untrusted = False

    def start(self) -> None:
        """Connect to the node, starting one if necessary, so that the first request finds it ready.
        Raise if a node must be started and its settings are bad.
        """
        if self._connect() is None and embedded_node.is_allowed(self._settings):
            embedded_node.check(self._settings)
        with suppress(PoolError):
            self._attach(embedded_node.START_TIMEOUT_S)
            check_node(self._settings, self._num_local_ranks)

    def read(
        self, pages: PageRun, shards: Sequence[int], limits: LoadLimits = NO_LIMITS
    ) -> AbstractContextManager[Lease]:
        time_left_s = max(0.0, limits.deadline - self._clock())
        request = wire.ReadLeaseRequest(
            runs=[pages.sliced(0, wire.MAX_KEYS)],
            wait_s=NODE_SHARE_OF_TIMEOUT * self._settings.transfer_timeout,
            finish_in_s=time_left_s if time_left_s <= MAX_SECONDS else None,
            queue_s=limits.queue_s,
        )
        return self._attach(start_timeout_s=0).lease(request, pages.shape, shards)

    def write(self, pages: PageRun, shards: Sequence[int]) -> AbstractContextManager[Lease]:
        timeout_s = self._settings.transfer_timeout
        attachment = self._attach(timeout_s)
        max_bytes = _REGISTERED_WRITE_BYTES if attachment.is_registered else _WRITE_BYTES
        count = min(wire.MAX_WRITE_KEYS, 1 + max_bytes // pages.shape.size_bytes)
        request = wire.WriteLeaseRequest(
            pages=pages.sliced(0, count), shards=list(shards), wait_s=timeout_s / 3
        )
        return attachment.lease(request, pages.shape, shards)

    @property
    def location_id(self) -> str:
        return socket_dir.identity(self._settings.dir)

    def register_for(self, device: HostRegistrar) -> None:
        with self._lock:
            self._device = device
            if self._attachment is not None:
                self._attachment.register_for(device)

    def close(self) -> None:
        with self._lock:
            attachment, self._attachment = self._attachment, None
            self._retry_at = float("inf")
        if attachment is not None:
            attachment.close()

    def _attach(self, start_timeout_s: float) -> _Attachment:
        """Return the connection to the node and the mapping of its memory, or raise `PoolError`.

        If no node runs and `start_timeout_s` is not 0, this may start a node and wait that long.
        """
        if attachment := self._connect():
            return attachment
        if self._is_listener_untrusted:
            raise PoolError(Reason.NODE_UNTRUSTED)
        now = self._clock()
        is_due = start_timeout_s and now >= self._retry_at and self._restart_backoff.is_due(now)
        if is_due and embedded_node.is_allowed(self._settings):
            # The attempt counts as a failure in advance, so that no other thread makes one too.
            self._restart_backoff.record_failure(now + start_timeout_s)
            if embedded_node.start(self._settings, self._num_local_ranks, start_timeout_s):
                while not (attachment := self._connect()):
                    if self._clock() > now + start_timeout_s:
                        logger.warning(
                            "no node started: see %s", self._settings.dir / socket_dir.LOG
                        )
                        raise PoolError(Reason.NODE_DOWN)
                    self._runtime.sleep(0.01)
                self._restart_backoff.reset()
                return attachment
        raise PoolError(Reason.NODE_DOWN)

    def _connect(self) -> _Attachment | None:
        """Return the connection to the node and the mapping of its memory, connecting if necessary.
        Return None if no node can be reached.
        """
        with self._lock:
            if self._attachment is not None and self._attachment.ended:
                if self._attachment.refused:
                    self._retry_at = self._clock() + RETRY_AFTER_REFUSAL_S
                self._attachment = None
            if self._attachment is None and self._clock() >= self._retry_at:
                self._is_listener_untrusted = False
                try:
                    self._attachment = _Attachment(self._settings, self._device, self._runtime)
                except (OSError, StoreError) as error:  # The lookup client logs the reason.
                    self._is_listener_untrusted = isinstance(error, UntrustedListenerError)
            return self._attachment
