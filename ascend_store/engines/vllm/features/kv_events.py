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
    """They have the block sizes and group numbers of the engine's own, and another medium."""

    def __init__(
        self,
        catalog: KVEventTracker,
        manager: "KVCacheManager",
        pooled: StoredGroups,
        in_backend: bool,
    ) -> None:
        self._catalog, self._manager, self._pooled = catalog, manager, pooled
        self._medium = "STORAGE" if in_backend else "CPU"

    def take(self) -> list[KVCacheEvent]:
        return [
            self._stored(*change)
            if isinstance(change, BlocksStored)
            else BlockRemoved(
                block_hashes=list(map(maybe_convert_block_hash, change.hashes)),
                medium=self._medium,
                group_idx=self._pooled.group_ids[change.group],
            )
            for change in self._catalog.take_changes()
        ]

    def _stored(self, request: "Request", group: int, blocks: range) -> BlockStored:
        spec, group_id = self._pooled.spec, self._pooled.group_ids[group]
        size, lora = spec.groups[group].block_size, request.lora_request
        with_parent = range(max(0, blocks.start - 1), blocks.stop)
        own = hashes_of(request, with_parent, size // spec.hash_block_size)
        hashes = list(map(maybe_convert_block_hash, own))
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
            **release().hashed_beside_tokens(self._manager, request, starts),
        )
