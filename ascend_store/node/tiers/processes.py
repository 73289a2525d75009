"""Starts the child processes of a node's lower tiers, reports on them, and shuts them down."""

import logging
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ascend_store.backend.driver import Driver
from ascend_store.core.pages import Tier
from ascend_store.ipc.event_loop import EventLoop
from ascend_store.node.invalidation.membership import NodeIdentity
from ascend_store.node.memory.region import MemoryRegion
from ascend_store.node.node import Node
from ascend_store.node.runtime import NodeRuntime
from ascend_store.node.tiers.child_group import ChildGroup
from ascend_store.node.tiers.child_messages import StartTier
from ascend_store.node.tiers.segment_owner import SegmentOwner
from ascend_store.node.tiers.tier_client import GetScores, TierClient
from ascend_store.node.tiers.write_back import DISK_SHARE, WriteBack
from ascend_store.settings import Settings
from ascend_store.storage.tier_config import bytes_to_lend
from ascend_store.utils import host_memory
from ascend_store.utils.cores import num_usable_cores

logger = logging.getLogger(__name__)

_CLOSE_S = 2.0
# A lane mostly waits, so even a small host gains from a few. At 2 GB/s each, 32 fill 400 Gbit/s.
_MIN_DEFAULT_LANES, _MAX_DEFAULT_LANES = 4, 32
_MEMORY_BYTES_PER_LANE = 2 << 30


def default_num_lanes(memory_bytes: int) -> int:
    """Return the default of `backend_lanes` for a node with a memory tier of this size.

    Client processes and bounce buffers take memory beside that tier, so a small node on a large
    host gets few lanes, and stays within its container's limit.
    """
    num_lanes = min(num_usable_cores(), memory_bytes // _MEMORY_BYTES_PER_LANE, _MAX_DEFAULT_LANES)
    return max(num_lanes, _MIN_DEFAULT_LANES)


class NodeConfig(NamedTuple):
    """The settings, drivers and identity with which a node starts."""

    settings: Settings
    drivers: dict[Tier, Driver]
    num_local_ranks: int
    """How many ranks the engine that started this node has on this host. A backend's config file
    gives the memory to contribute per rank, so that amount is multiplied by this number.
    """
    node_id: str
    """The node's unique id. It is stored in the node's state folder, so it survives a restart."""

    @property
    def identity(self) -> NodeIdentity:
        return NodeIdentity(
            id=self.node_id,
            name=self.settings.node_name,
            has_disk=Tier.DISK in self.drivers,
            is_in_fleet=bool(self.settings.fleet),
        )


class TierProcesses:
    """Owns a `TierClient` for each lower tier, and a `SegmentOwner` if memory is contributed."""

    def __init__(
        self,
        config: NodeConfig,
        loop: EventLoop,
        memory: MemoryRegion,
        eviction_scores: GetScores,
        runtime: NodeRuntime,
    ) -> None:
        self._settings = settings = config.settings
        self._clock = runtime.clock
        self._memory = memory
        self.tier_clients: list[TierClient] = []
        self._segment_owners: list[SegmentOwner] = []
        for tier, driver in config.drivers.items():
            for note in driver.notes:
                logger.info("%s", note)
            lanes = driver.lanes(settings.backend_lanes or default_num_lanes(memory.size_bytes))
            start = StartTier(
                tier=tier, settings=settings.as_given(), node_pid=os.getpid(), lanes=lanes
            )
            spawn = partial(runtime.spawn_tier_process, loop, start, memory.descriptor)
            tier_client = TierClient(
                tier,
                driver.label,
                partial(ChildGroup, spawn, lanes, self._clock),
                settings.tier_timeout,
                memory.size_bytes,
                self._clock,
                moves_data=not driver.needs_device,
                eviction_scores=eviction_scores,
                lanes=lanes,
            )
            self.tier_clients.append(tier_client)
            size = bytes_to_lend(driver, settings, config.num_local_ranks)
            if size:
                spawn = partial(
                    runtime.spawn_tier_process, loop, replace(start, lend_bytes=size), None
                )
                self._segment_owners.append(
                    SegmentOwner(tier_client, spawn, size, self._free_bytes, self._clock)
                )

    def _free_bytes(self) -> int:
        """Return how much host memory will still be free once the node has faulted in the rest of
        its shared memory.
        """
        return host_memory.free_memory() - self._memory.untouched_bytes

    def tick(self) -> None:
        """Start or restart the child process that contributes host memory to the backend, if it is
        not running and its next attempt is due.
        """
        for owner in self._segment_owners:
            owner.tick()

    def status(self, node: Node) -> dict[str, Any]:
        """Return the lower tiers' part of the node's status."""
        status: dict[str, Any] = {
            "grace_s": self._settings.grace_period + 3 * _CLOSE_S if self.tier_clients else 0,
            "lent_bytes": sum(owner.lent_bytes for owner in self._segment_owners),
            "to_lend_bytes": sum(owner.size_bytes for owner in self._segment_owners),
            "lend_error": "".join(owner.error for owner in self._segment_owners),
        }
        for tier_client in self.tier_clients:
            status[str(tier_client.tier)] = tier_client.status() | {
                "backlog_bytes": 0,
                "put_error": "",
            }
        for write_back in node.write_backs:
            status[str(write_back.tier_client.tier)].update(
                backlog_bytes=write_back.backlog_bytes, put_error=write_back.error
            )
        status["direct"] = node.ranks.status()
        return status

    def flush(self, node: Node) -> Iterator[None]:
        """At shutdown, write to the lower tiers the pages in memory that they do not have yet. Give
        up after the time in the setting `grace_period`.

        The caller runs the event loop at each yield.
        """
        if not self.tier_clients:
            return
        deadline = self._clock() + self._settings.grace_period
        yield from self._finish_records(node)
        disks = [
            write_back
            for write_back in node.write_backs
            if write_back.tier_client.tier is Tier.DISK
        ]
        size_bytes = int(DISK_SHARE * self._settings.disk_capacity_bytes)
        for step in (WriteBack.restart_with, WriteBack.refresh_in_order):
            # A row is valid only until the next yield, so this loop does not yield. That delays no
            # engine, since the engines have disconnected.
            for disk in disks:
                rows = np.concatenate([np.empty(0, np.int32), *node.memory.best_first(size_bytes)])
                step(disk, rows)
            while any(
                write_back.backlog_bytes and write_back.tier_client.accepts_calls
                for write_back in node.write_backs
            ):
                if self._clock() > deadline:
                    logger.warning("the grace period has ended before every page was written")
                    return
                yield

    def _finish_records(self, node: Node) -> Iterator[None]:
        """At shutdown, yield until the node has written its pending epoch records and its last
        change to the backend's roster of nodes, or for at most `_CLOSE_S`.
        """
        tier_lookups, deadline = node.tier_lookups, self._clock() + _CLOSE_S
        roster = tier_lookups.roster
        while self._clock() < deadline and (
            tier_lookups.epochs.has_writes_due
            or (roster and roster.has_changes_due and roster.can_reach_backend)
        ):
            yield

    def close(self) -> None:
        """End all the child processes."""
        for tier_client in self.tier_clients:
            tier_client.close(_CLOSE_S)
        for owner in self._segment_owners:
            owner.close(_CLOSE_S)
