"""Why a token missed or a page was not saved. docs/operating.md explains each to the operator."""

from enum import StrEnum


class Reason(StrEnum):
    NOT_STORED = "not_stored"
    NO_CHECKPOINT = "no_checkpoint"
    NEEDS_SAME_BLOCK_SIZE = "needs_same_block_size"
    NEEDS_SAME_CP_SIZE = "needs_same_cp_size"
    NEEDS_SAME_TP_SIZE = "needs_same_tp_size"
    NODE_DOWN = "node_down"
    NODE_LATE = "node_late"
    DISK_DOWN = "disk_down"
    DISK_LATE = "disk_late"
    BACKEND_DOWN = "backend_down"
    BACKEND_LATE = "backend_late"
    NO_BACKEND = "no_backend"
    TOO_SLOW = "too_slow"
    CORRUPT = "corrupt"
    EVICTED = "evicted"
    NOT_HELD = "not_held"
    BYPASSED = "bypassed"
    POOL_FULL = "pool_full"
    BACKLOG = "backlog"
    BLOCKS_GONE = "blocks_gone"
    STALE = "stale"
    CANCELLED = "cancelled"
    COPY_FAILED = "copy_failed"
    SAVE_SHED = "save_shed"
    SHARD_MISSING = "shard_missing"
    OVER_QUOTA = "over_quota"
    OTHER_NAMESPACE = "other_namespace"
    INVALIDATED = "invalidated"
    EXPIRED = "expired"
    SWITCHED_OFF = "switched_off"
    DRAINING = "draining"
    FLEET_DOWN = "fleet_down"


class Mode(StrEnum):
    """What the operator lets an engine do with the pool."""

    ON = "on"
    SAVE_ONLY = "save_only"
    OFF = "off"


class PoolError(Exception):
    """A call to the pool failed. This costs a hit or a save, and never reaches the engine."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason
