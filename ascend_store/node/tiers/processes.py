"""A node's children: which it has, and how they end."""

import logging
import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ascend_store.backend.driver import Driver
from ascend_store.core.pages import Tier
from ascend_store.ipc.child_process import ChildProcess
from ascend_store.ipc.event_loop import EventLoop
from ascend_store.node.invalidation.membership import NodeIdentity
from ascend_store.node.lease_scheduler import DISK_SHARE, LeaseScheduler
from ascend_store.node.memory.region import MemoryRegion
from ascend_store.node.tiers.child_messages import FromTier, StartTier
from ascend_store.node.tiers.segment_owner import SegmentOwner
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.node.tiers.write_back import WriteBack
from ascend_store.settings import Settings
from ascend_store.storage.tier_config import bytes_to_lend
from ascend_store.utils import host_memory

logger = logging.getLogger(__name__)

_child = partial(ChildProcess, "ascend_store.node.tiers.child_main", FromTier)
_CLOSE_S = 2.0


class NodeConfig(NamedTuple):
    settings: Settings
    drivers: dict[Tier, Driver]
    num_local_ranks: int
    """Of the engine that started the node. A backend's own file gives the memory for each."""
    node_id: str
    """From the node's state folder."""

    @property
    def identity(self) -> NodeIdentity:
        return NodeIdentity(
            id=self.node_id,
            name=self.settings.node_name,
            has_disk=Tier.DISK in self.drivers,
            is_in_fleet=bool(self.settings.fleet),
        )


class TierProcesses:
    def __init__(self, plan: NodeConfig, loop: EventLoop, memory: MemoryRegion) -> None:
        self._settings = settings = plan.settings
        self._memory = memory
        self.links: list[TierClient] = []
        self._lenders: list[SegmentOwner] = []
        for tier, driver in plan.drivers.items():
            for note in driver.notes:
                logger.info("%s", note)
            start = StartTier(tier=tier, settings=settings.as_given(), node_pid=os.getpid())
            spawn = partial(_child, loop, start, memory.descriptor)
            link = TierClient(
                tier,
                driver.label,
                spawn,
                settings.tier_timeout,
                memory.size_bytes,
                time.monotonic,
                moves_data=not driver.needs_device,
            )
            self.links.append(link)
            if size := bytes_to_lend(driver, settings, plan.num_local_ranks):
                spawn = partial(_child, loop, replace(start, lend_bytes=size), None)
                self._lenders.append(
                    SegmentOwner(link, spawn, size, self._free_bytes, time.monotonic)
                )

    def _free_bytes(self) -> int:
        """Once the node has touched all of its own."""
        return host_memory.free_memory() - (self._memory.size_bytes - self._memory.ready_bytes)

    def tick(self) -> None:
        for lender in self._lenders:
            lender.tick()

    def status(self, tiers: LeaseScheduler) -> dict[str, Any]:
        status: dict[str, Any] = {
            "grace_s": self._settings.grace_period + 3 * _CLOSE_S if self.links else 0,
            "lent_bytes": sum(lender.lent_bytes for lender in self._lenders),
            "to_lend_bytes": sum(lender.size_bytes for lender in self._lenders),
            "lend_error": "".join(lender.error for lender in self._lenders),
        }
        for link in self.links:
            status[str(link.tier)] = link.status() | {"backlog_bytes": 0, "put_error": ""}
        for back in tiers.write_backs:
            status[str(back.link.tier)].update(
                backlog_bytes=back.backlog_bytes, put_error=back.error
            )
        status["direct"] = tiers.ranks.status()
        return status

    def wind_up(self, tiers: LeaseScheduler) -> Iterator[None]:
        """Write out what the tiers lack. The caller serves the links at each yield."""
        if not self.links:
            return
        deadline = time.monotonic() + self._settings.grace_period
        yield from self._finish_records(tiers)
        disks = [back for back in tiers.write_backs if back.link.tier is Tier.DISK]
        size_bytes = int(DISK_SHARE * (self._settings.disk_size or 0))
        for step in (WriteBack.start_over, WriteBack.rank):
            for disk in disks:  # in one go: the engines have left, and a row is good until a yield
                step(
                    disk,
                    np.concatenate([np.empty(0, np.int32), *tiers.memory.best_first(size_bytes)]),
                )
            while any(back.backlog_bytes and back.link.is_open for back in tiers.write_backs):
                if time.monotonic() > deadline:
                    logger.warning("the grace period has ended before every page was written")
                    return
                yield

    def _finish_records(self, tiers: LeaseScheduler) -> Iterator[None]:
        """Write the last epoch records, and this node's departure. The caller serves at a yield."""
        searches, deadline = tiers.searches, time.monotonic() + _CLOSE_S
        roster = searches.roster
        while time.monotonic() < deadline and (
            searches.epochs.has_writes_due
            or (roster and roster.has_changes_due and roster.can_reach_backend)
        ):
            yield

    def close(self) -> None:
        for link in self.links:
            link.close(_CLOSE_S)
        for lender in self._lenders:
            lender.close(_CLOSE_S)
