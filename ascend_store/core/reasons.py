"""Why a token missed or a page was not saved. docs/guides/operations/explain-misses.md has each for the operator."""

from typing import NamedTuple

from ascend_store.compat import StrEnum


class Reason(StrEnum):
    NOT_STORED = "not_stored"
    NO_CHECKPOINT = "no_checkpoint"
    NEEDS_SAME_BLOCK_SIZE = "needs_same_block_size"
    NEEDS_SAME_CP_SIZE = "needs_same_cp_size"
    NEEDS_SAME_TP_SIZE = "needs_same_tp_size"
    NODE_DOWN = "node_down"
    NODE_LATE = "node_late"
    NODE_UNTRUSTED = "node_untrusted"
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
    DECLINED = "declined"
    BACKLOG = "backlog"
    BLOCKS_GONE = "blocks_gone"
    STALE = "stale"
    CANCELLED = "cancelled"
    COPY_FAILED = "copy_failed"
    SAVE_SHED = "save_shed"
    SHARD_MISSING = "shard_missing"
    OVER_QUOTA = "over_quota"
    OTHER_NAMESPACE = "other_namespace"
    OTHER_NODE = "other_node"
    INVALIDATED = "invalidated"
    EXPIRED = "expired"
    SWITCHED_OFF = "switched_off"
    DRAINING = "draining"
    FLEET_DOWN = "fleet_down"
    HANDOVER_LATE = "handover_late"
    HANDOVER_REFUSED = "handover_refused"
    HASHING = "hashing_weights"
    MEDIA_UUID = "media_uuid"
    UNKNOWN = "unknown"


class Advice(NamedTuple):
    detail: str
    remedy: str


_MORE_MEMORY = "Give the node more memory."
_SEE_ERROR = "`ascend-store status` has its error."
_SEE_SPEED = "See its speed in `ascend-store status`, or raise lookup_timeout and transfer_timeout."
ADVICE = {
    Reason.NOT_STORED: Advice(
        "Never stored, as far as this node knows.",
        "None for a new prompt. Otherwise `ascend-store doctor` tells whether engines save.",
    ),
    Reason.NO_CHECKPOINT: Advice(
        "The full-attention pages were there, but no window or state to resume from.",
        "None: a request that misses so saves a checkpoint there for the next.",
    ),
    Reason.NEEDS_SAME_BLOCK_SIZE: Advice(
        "Not stored for this block size, and the model is also served with another.",
        "Give both engines the same --block-size.",
    ),
    Reason.NEEDS_SAME_CP_SIZE: Advice(
        "Not stored for this context parallelism, and the model is also served with another.",
        "Give both engines the same context-parallel sizes.",
    ),
    Reason.NEEDS_SAME_TP_SIZE: Advice(
        "Not stored for this TP size, and this cache cannot be cut from another's.",
        "Give both engines the same --tensor-parallel-size.",
    ),
    Reason.NODE_DOWN: Advice(
        "The engine had no node, or one of another protocol version.", "See the engine's log."
    ),
    Reason.NODE_LATE: Advice("The node did not answer in time.", "Give it a core of its own."),
    Reason.NODE_UNTRUSTED: Advice(
        "Another user listened on the node's socket, in a place that any user can write to.",
        "The engine's log names the user and the folder. Give the node a private folder.",
    ),
    Reason.DISK_DOWN: Advice("The disk was down. It may have the pages.", _SEE_ERROR),
    Reason.DISK_LATE: Advice("The disk did not answer in time.", _SEE_SPEED),
    Reason.BACKEND_DOWN: Advice("The backend was down. It may have the pages.", _SEE_ERROR),
    Reason.BACKEND_LATE: Advice("The backend did not answer in time.", _SEE_SPEED),
    Reason.NO_BACKEND: Advice(
        "The engine spans nodes or uses direct transfer, and there is no backend.",
        "Give its nodes one.",
    ),
    Reason.TOO_SLOW: Advice(
        "The pages were in a lower tier, and computing was quicker than fetching them.",
        "Use a faster tier or more memory, or prefetch the prompt.",
    ),
    Reason.CORRUPT: Advice(
        "A shard failed its checksum, and was removed.",
        "If it recurs, check the disk, the backend and the network.",
    ),
    Reason.EVICTED: Advice(
        "Stored, and then evicted.", "Add memory, a disk or a backend, or pin the prompt."
    ),
    Reason.NOT_HELD: Advice(
        "The hit could not be held: it is over half of the memory, or the engine spans hosts.",
        _MORE_MEMORY,
    ),
    Reason.BYPASSED: Advice(
        "The request could not use the pool, or another connector served it.",
        "None. The manual's page on the engine lists such requests.",
    ),
    Reason.POOL_FULL: Advice("No page in memory could make room.", _MORE_MEMORY),
    Reason.DECLINED: Advice(
        "The memory was full of pages that were likelier to be used again, and kept those.",
        "None: this is eviction at work. For more hits add memory, a disk or a backend.",
    ),
    Reason.BACKLOG: Advice(
        "Saves already held half of the engine's blocks.",
        "Give the engine more KV cache, or the node a core of its own.",
    ),
    Reason.BLOCKS_GONE: Advice(
        "The engine no longer had the window or state to save.", "None: a later request saves it."
    ),
    Reason.STALE: Advice(
        "The request may have rested on earlier weights.",
        "Reset the engine's caches after each weight update.",
    ),
    Reason.CANCELLED: Advice("A reset or a weight update overtook the copy.", "None."),
    Reason.COPY_FAILED: Advice("The copy failed.", "The engine's log has the traceback."),
    Reason.SAVE_SHED: Advice(
        "An earlier request computed these tokens, but their save was shed.",
        "Give the node more memory, or a faster tier below it.",
    ),
    Reason.SHARD_MISSING: Advice(
        "Some ranks' shards were stored, and another's was missing.",
        "See the log of each rank, and whether the backend evicts or loses values.",
    ),
    Reason.OVER_QUOTA: Advice(
        "The tenant's quota left no room for these pages.", "Raise the tenant's quota."
    ),
    Reason.OTHER_NAMESPACE: Advice(
        "Stored under another namespace.", "Make the fields that differ equal."
    ),
    Reason.OTHER_NODE: Advice(
        "Stored on another node, and in no tier that this one can reach.",
        "Give the nodes one backend, or route requests by Locate.",
    ),
    Reason.INVALIDATED: Advice(
        "Stored before the namespace was invalidated.", "None: the pages are stored afresh."
    ),
    Reason.EXPIRED: Advice("Stored, and then older than the greatest age.", "Raise that age."),
    Reason.SWITCHED_OFF: Advice(
        "The pool was switched off, or to save-only, for this engine.", "Switch it on."
    ),
    Reason.DRAINING: Advice("The node was draining, and took no pages.", "End the drain."),
    Reason.FLEET_DOWN: Advice(
        "The node was out of touch with the fleet, and may have missed an invalidation.",
        "Bring the fleet's Redis back. " + _SEE_ERROR,
    ),
    Reason.HANDOVER_LATE: Advice(
        "The prefill engine's pages had not come when the wait for them ended.",
        "See the prefill engine's log and its node's status, or raise handover_timeout.",
    ),
    Reason.HANDOVER_REFUSED: Advice(
        "The prefill engine said that it could not hand these tokens over.",
        "The decode engine's log has its reason.",
    ),
    Reason.HASHING: Advice(
        "The engine was still hashing its weights or the request's adapter.",
        "None if it passes. If it lasts, check the file system that holds them.",
    ),
    Reason.MEDIA_UUID: Advice(
        "These tokens follow a media item that was named by a uuid, and not by its content.",
        "Send the item without a uuid.",
    ),
    Reason.UNKNOWN: Advice(
        "The engine or the node gave a reason that only its later release has.",
        "Upgrade the other.",
    ),
}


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
