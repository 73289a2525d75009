"""A node's children: which it has, and how they end."""

import logging
import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ascend_store import host
from ascend_store.backend.driver import Driver
from ascend_store.backend.tiers import bytes_to_lend
from ascend_store.core.membership import NodeIdentity
from ascend_store.core.pages import Tier
from ascend_store.node.child import Child
from ascend_store.node.loop import Loop
from ascend_store.node.lower.lender import Lender
from ascend_store.node.lower.link import Link
from ascend_store.node.lower.messages import Start, Word
from ascend_store.node.memory import Memory
from ascend_store.node.tiers import DISK_SHARE, Tiers
from ascend_store.node.write_back import WriteBack
from ascend_store.settings import Settings

logger = logging.getLogger(__name__)

_child = partial(Child, "ascend_store.node.lower", Word)
_CLOSE_S = 2.0


class Plan(NamedTuple):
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


class Lower:
    def __init__(self, plan: Plan, loop: Loop, memory: Memory) -> None:
        self._settings = settings = plan.settings
        self._memory = memory
        self.links: list[Link] = []
        self._lenders: list[Lender] = []
        for tier, driver in plan.drivers.items():
            for note in driver.notes:
                logger.info("%s", note)
            start = Start(tier=tier, settings=settings.as_given(), node_pid=os.getpid())
            spawn = partial(_child, loop, start, memory.descriptor)
            link = Link(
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
                self._lenders.append(Lender(link, spawn, size, self._free_bytes, time.monotonic))

    def _free_bytes(self) -> int:
        """Once the node has touched all of its own."""
        return host.free_memory() - (self._memory.size_bytes - self._memory.ready_bytes)

    def tick(self) -> None:
        for lender in self._lenders:
            lender.tick()

    def status(self, tiers: Tiers) -> dict[str, Any]:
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

    def wind_up(self, tiers: Tiers) -> Iterator[None]:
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

    def _finish_records(self, tiers: Tiers) -> Iterator[None]:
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
