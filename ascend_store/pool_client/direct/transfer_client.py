"""The `TransferClient` for direct transfer. It leases slots of the staging buffer."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from math import inf

from ascend_store.backend.driver import Driver
from ascend_store.core.backend import Backend
from ascend_store.core.layouts import DIRECT
from ascend_store.core.pages import PageRun
from ascend_store.core.reasons import PoolError
from ascend_store.pool_client import embedded_node
from ascend_store.pool_client.direct.backend_client import SCRATCH_BYTES, DirectBackendClient
from ascend_store.pool_client.direct.batch_sizer import (
    MAX_GETS_IN_FLIGHT,
    MAX_PUTS_IN_FLIGHT,
    BatchSizer,
)
from ascend_store.pool_client.direct.context import DirectContext
from ascend_store.pool_client.direct.control_client import ControlClient
from ascend_store.pool_client.direct.loads import DirectLoader
from ascend_store.pool_client.direct.saves import DirectSaver
from ascend_store.pool_client.direct.staging import StagingBuffer
from ascend_store.protocol import wire
from ascend_store.protocol.clients import NO_LIMITS, HostRegistrar, Lease, LoadLimits
from ascend_store.protocol.host_memory import HostAllocator
from ascend_store.settings import Settings, format_size
from ascend_store.storage import layout_directory, page_io, slots

logger = logging.getLogger(__name__)


class DirectTransferClient:
    """The `TransferClient` that exchanges pages with the backend itself, bypassing the node's
    memory. A read lease gets pages from the backend, and a committed write lease puts them there.
    """

    location_id = DIRECT

    def __init__(
        self,
        settings: Settings,
        driver: Driver,
        device: HostAllocator,
        num_local_ranks: int,
        engine: str,
    ) -> None:
        self._engine = engine
        self._timeout_s = settings.transfer_timeout + driver.link_setup_s
        self._lend_bytes = 0
        if driver.needs_device:  # The node has no device, so the ranks contribute the memory.
            total = settings.backend_memory
            wanted_bytes = driver.memory_bytes if total is None else total // num_local_ranks
            self._lend_bytes = driver.bytes_lent_by_rank(wanted_bytes)
        self._control = ControlClient(
            settings, num_local_ranks, self._report, self._run_proxy_request
        )
        allocator = None if driver.uses_host_nic else device
        self._staging = StagingBuffer(settings.staging_memory, SCRATCH_BYTES, allocator)
        self._client = DirectBackendClient(
            driver.label,
            lambda: driver.connect_in_engine(settings.tier_timeout, device.index, self._lend_bytes),
            device.enter,
            self._staging,
            self._timeout_s,
        )
        self._context = context = DirectContext(self._staging, self._client)
        # A quarter of the staging for each direction is enough to keep it busy.
        get_sizer = BatchSizer(
            min(page_io.GET_BYTES, settings.staging_memory // 4 // MAX_GETS_IN_FLIGHT)
        )
        put_sizer = BatchSizer(
            min(page_io.PUT_BYTES, settings.staging_memory // 4 // MAX_PUTS_IN_FLIGHT)
        )
        self._loads = DirectLoader(context, get_sizer, self._timeout_s, self._control.max_age_s)
        self._saves = DirectSaver(context, put_sizer, self._timeout_s)

    def start(self) -> None:
        """Wait briefly for the backend and the node, so that the first request finds them ready."""
        self._client.has_tried.wait(embedded_node.START_TIMEOUT_S)
        self._control.start()
        size = format_size(self._staging.size_bytes)
        logger.info("direct transfer to %s, through %s of staging", self._client.label, size)

    def read(
        self, pages: PageRun, shards: Sequence[int], limits: LoadLimits = NO_LIMITS
    ) -> AbstractContextManager[Lease]:
        return self._loads.read(pages, shards)

    def write(self, pages: PageRun, shards: Sequence[int]) -> AbstractContextManager[Lease]:
        self._loads.drop_idle_streams()  # They occupy staging.
        return self._saves.write(pages, shards)

    def register_for(self, device: HostRegistrar) -> None:
        self._staging.register_host(device)

    def close(self) -> None:
        if self._control.is_closed:
            return
        self._loads.drop_idle_streams(idle_s=-1)
        is_idle = self._client.close()
        self._control.close()
        self._staging.close(may_be_written=not is_idle)

    def _report(self) -> tuple[wire.DirectRankStatus, Counter[str]]:
        """Return the rank's status and its counts since the start."""
        self._loads.drop_idle_streams()
        client, staging = self._client, self._staging
        speed = self._loads.batch_sizer.bytes_per_s
        rank = wire.DirectRankStatus(
            engine=self._engine,
            name=client.label,
            state="up" if client.is_up else "down" if client.error else "connecting",
            error=client.error,
            put_error=self._saves.error,
            staging_bytes=staging.size_bytes,
            leased_bytes=max(0, staging.leased_bytes),
            retired_bytes=staging.retired_bytes,
            backlog_bytes=self._saves.backlog_bytes,
            lent_bytes=self._lend_bytes if client.is_connected else 0,
            get_bytes_per_s=None if speed == inf else max(1, round(speed)),
            supports_slot_calls=True,
        )
        return rank, self._context.counts()

    def _run_proxy_request(self, request: wire.ProxyRequest) -> wire.ProxyReply:
        """Read or write the backend's metadata for the node. A failure is put in the reply."""

        def run(backend: Backend) -> wire.ProxyReply:
            scratch = self._staging.scratch
            if isinstance(request, wire.ProxyProbe):
                return wire.ProxyReply(id=request.id, error=page_io.round_trip(backend, scratch)[1])
            if isinstance(request, wire.ProxySlotCall):
                records = slots.run(backend, scratch, request.call)
                error = "a get failed" if records is None else ""
                return wire.ProxyReply(id=request.id, records=records or {}, error=error)
            ours = dict(request.layout_entries)
            found = layout_directory.exchange(
                backend, scratch, request.directory, ours, request.superseded
            )
            if found is None:
                return wire.ProxyReply(id=request.id, error="a get failed")
            return wire.ProxyReply(id=request.id, layout_entries=(*found.items(),))

        deadline = time.monotonic() + self._timeout_s
        try:
            return self._client.result(self._client.start(run), deadline)
        except PoolError as error:
            return wire.ProxyReply(id=request.id, error=self._client.error or error.reason)
