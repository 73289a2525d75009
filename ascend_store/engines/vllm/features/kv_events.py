"""Converts changes of the pool's pages to the KV events that vLLM publishes to routers."""

from typing import TYPE_CHECKING

from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from ascend_store.engines.vllm.kv_layout.groups import StoredGroups
from ascend_store.engines.vllm.versions import release
from ascend_store.features.kv_events.tracker import BlocksStored, KVEventTracker, hashes_of

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request


class KVEventPublisher:
    """Builds vLLM's `BlockStored` and `BlockRemoved` events for the pool's pages.

    The events use the same block sizes and group indexes as vLLM's own, but a different `medium`.
    """

    def __init__(
        self,
        tracker: KVEventTracker,
        manager: "KVCacheManager",
        stored: StoredGroups,
        in_backend: bool,
    ) -> None:
        self._tracker, self._manager, self._stored = tracker, manager, stored
        self._medium = "STORAGE" if in_backend else "CPU"

    def take(self) -> list[KVCacheEvent]:
        """Return the events for the changes since the last call."""
        return [
            self._block_stored(*change)
            if isinstance(change, BlocksStored)
            else BlockRemoved(
                block_hashes=list(map(maybe_convert_block_hash, change.hashes)),
                medium=self._medium,
                group_idx=self._stored.group_ids[change.group],
            )
            for change in self._tracker.take_changes()
        ]

    def _block_stored(self, request: "Request", group: int, blocks: range) -> BlockStored:
        spec, group_id = self._stored.spec, self._stored.group_ids[group]
        size, lora = spec.groups[group].block_size, request.lora_request
        with_parent = range(max(0, blocks.start - 1), blocks.stop)
        raw_hashes = hashes_of(request, with_parent, size // spec.hash_block_size)
        hashes = list(map(maybe_convert_block_hash, raw_hashes))
        starts = range(blocks.start * size, blocks.stop * size, size)
        kind, window = self._manager.kv_cache_event_metadata[group_id]
        return BlockStored(
            parent_block_hash=hashes.pop(0) if blocks.start else None,
            block_hashes=hashes,
            token_ids=list(request.all_token_ids[starts.start : starts.stop]),
            block_size=size,
            lora_id=lora.adapter_id if lora else None,
            lora_name=lora.name if lora else None,
            medium=self._medium,
            group_idx=group_id,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            **release().extra_event_fields(self._manager, request, starts),
        )
