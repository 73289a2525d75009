"""The worker's half of the pool under direct transfer: slots of staging, handed to the backend."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from math import inf

from ascend_store.backend import directory, shards, slots
from ascend_store.backend.driver import Driver
from ascend_store.core.backend import Backend
from ascend_store.core.layouts import DIRECT
from ascend_store.core.pages import Pages
from ascend_store.core.pinning import HostAllocator
from ascend_store.core.pool import Lease, Pinner
from ascend_store.core.reasons import PoolError
from ascend_store.pool import embedded, wire
from ascend_store.pool.direct.flow import GETS_AHEAD, PUTS_BEHIND, Flow
from ascend_store.pool.direct.liaison import Liaison
from ascend_store.pool.direct.loads import Loads
from ascend_store.pool.direct.passage import Passage
from ascend_store.pool.direct.saves import Saves
from ascend_store.pool.direct.staging import Staging
from ascend_store.pool.direct.store_client import SCRATCH_BYTES, StoreClient
from ascend_store.settings import Settings, format_size

logger = logging.getLogger(__name__)


class DirectMemory:
    """A `PoolMemory`. It keeps no page: a read is a get, and a commit starts a put."""

    place = DIRECT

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
        if driver.needs_device:  # the node has none, so it cannot lend
            total = settings.backend_memory
            wanted_bytes = driver.memory_bytes if total is None else total // num_local_ranks
            self._lend_bytes = driver.bytes_lent_by_rank(wanted_bytes)
        self._liaison = Liaison(settings, num_local_ranks, self._report, self._run_errand)
        allocator = None if driver.uses_host_nic else device
        self._staging = Staging(settings.staging_memory, SCRATCH_BYTES, allocator)
        self._client = StoreClient(
            driver.label,
            lambda: driver.connect_in_engine(settings.tier_timeout, device.index, self._lend_bytes),
            device.enter,
            self._staging,
            self._timeout_s,
        )
        self._passage = passage = Passage(self._staging, self._client)
        # Half of the staging is enough to keep both ways busy.
        getting = Flow(min(shards.GET_BYTES, settings.staging_memory // 4 // GETS_AHEAD))
        putting = Flow(min(shards.PUT_BYTES, settings.staging_memory // 4 // PUTS_BEHIND))
        self._loads = Loads(passage, getting, self._timeout_s, self._liaison.max_age_s)
        self._saves = Saves(passage, putting, self._timeout_s)

    def start(self) -> None:
        """Have the store and the node there for the first request, if they can be had."""
        self._client.has_tried.wait(embedded.START_TIMEOUT_S)
        self._liaison.start()
        size = format_size(self._staging.size_bytes)
        logger.info("direct transfer to %s, through %s of staging", self._client.label, size)

    def read(self, pages: Pages, shards: Sequence[int]) -> AbstractContextManager[Lease]:
        return self._loads.read(pages, shards)

    def write(self, pages: Pages, shards: Sequence[int]) -> AbstractContextManager[Lease]:
        self._loads.drop_idle_streams()  # they hold staging
        return self._saves.write(pages, shards)

    def pin_for(self, device: Pinner) -> None:
        self._staging.pin(device)

    def close(self) -> None:
        if self._liaison.is_closed:
            return
        self._loads.drop_idle_streams(idle_s=-1)
        is_quiet = self._client.close()
        self._liaison.close()
        self._staging.close(may_be_written=not is_quiet)

    def _report(self) -> tuple[wire.Rank, Counter[str]]:
        self._loads.drop_idle_streams()
        client, staging = self._client, self._staging
        speed = self._loads.flow.bytes_per_s
        rank = wire.Rank(
            engine=self._engine,
            name=client.label,
            state="up" if client.is_up else "down" if client.error else "connecting",
            error=client.error,
            put_error=self._saves.error,
            staging_bytes=staging.size_bytes,
            leased_bytes=max(0, staging.leased_bytes),
            retired_bytes=staging.retired_bytes,
            backlog_bytes=self._saves.backlog_bytes,
            lent_bytes=self._lend_bytes * client.is_connected,
            get_bytes_per_s=None if speed == inf else max(1, round(speed)),
            takes_slot_calls=True,
        )
        return rank, self._passage.counts()

    def _run_errand(self, errand: wire.Errand) -> wire.Listed:
        def run(backend: Backend) -> wire.Listed:
            scratch = self._staging.scratch
            if isinstance(errand, wire.Probe):
                return wire.Listed(id=errand.id, error=shards.round_trip(backend, scratch)[1])
            if isinstance(errand, wire.Slots):
                records = slots.run(backend, scratch, errand.call)
                error = "a get failed" if records is None else ""
                return wire.Listed(id=errand.id, records=records or {}, error=error)
            ours = dict(errand.listings)
            found = directory.exchange(backend, scratch, errand.directory, ours, errand.superseded)
            if found is None:
                return wire.Listed(id=errand.id, error="a get failed")
            return wire.Listed(id=errand.id, listings=(*found.items(),))

        deadline = time.monotonic() + self._timeout_s
        try:
            return self._client.result(self._client.start(run), deadline)
        except PoolError as error:
            return wire.Listed(id=errand.id, error=self._client.error or error.reason)
