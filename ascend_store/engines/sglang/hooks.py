"""The one table of everything that the adapter patches, calls or reads in SGLang.

Each part says why it is needed and what happens on a release that lacks it. The modules are named
without the leading `sglang.`, and `ascend_store.engines.installed` explains the signatures.
"""

from dataclasses import dataclass
from functools import cached_property

from ascend_store.engines.installed import Needs, missing

PACKAGE = "sglang."
_SCHEDULER = "srt.managers.scheduler:Scheduler"
_REQUEST = "srt.managers.scheduler:Req"
_UPDATER = "srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_RECEIVER = "srt.managers.scheduler_components.request_receiver:SchedulerRequestReceiver"
_OPTIONS = "srt.server_args:ServerArgs"
_PARALLEL = "srt.arg_groups.fields.parallel:Parallel"
_HICACHE = "srt.mem_cache.hicache_storage"
_CONNECTION = "srt.disaggregation.base.conn"


@dataclass
class OptionalAbility:
    """Something that the adapter does without on a release that does not fit its needs."""

    consequence: str
    """What a user loses. It begins the line in the log."""
    needs: Needs

    @cached_property
    def lacks(self) -> list[str]:
        return missing(self.needs, PACKAGE)

    @property
    def fits(self) -> bool:
        return not self.lacks


# Required. A server that names the storage backend or the transfer backend is refused without them.

_IDENTITY = (
    # These tell what decides the bytes of the cache, and so which servers may share it.
    ("srt.runtime_context", "get_server_args() get_parallel() get_lora()"),
    ("srt.runtime_context", "process_model_config() attention_backends()"),
    (_OPTIONS, "resolved_dict() model_path revision load_format download_dir served_model_name"),
    (_OPTIONS, "port device nnodes dp_size disaggregation_mode lora_paths uno_lora_path"),
    (_OPTIONS, "speculative_algorithm speculative_draft_model_path speculative_draft_load_format"),
    (_OPTIONS, "speculative_draft_model_revision quantization_param_path kt_weight_path"),
    (_OPTIONS, "modelopt_checkpoint_restore_path mm_process_config kv_cache_dtype"),
    (_OPTIONS, "enable_page_major_kv_layout enable_unified_memory trust_remote_code"),
    ("srt.environ", "envs"),
    (_SCHEDULER, "tp_worker"),
    ("srt.managers.tp_worker:TpModelWorker", "model_runner"),
    ("srt.model_executor.model_runner:ModelRunner", "model"),
    (_PARALLEL, "tp_size pp_size attn_dp_size dp_rank tp_group attn_tp_group"),
    (_PARALLEL, "attn_tp_rank pp_rank"),
    ("srt.configs.model_config:ModelConfig", "hf_config dtype quantization context_len"),
    ("srt.configs.model_config:ModelConfig", "is_multimodal get_total_num_kv_heads()"),
    ("srt.distributed.parallel_state:GroupCoordinator", "all_gather_object(obj) world_size"),
    ("srt.lora.lora_registry:LoRARef", "lora_name lora_path"),
    ("srt.speculative.spec_info:SpeculativeAlgorithm", "is_eagle()"),
    (_SCHEDULER, "spec_algorithm scheduler_startup_begin"),
    ("kernels.ops.quantization.fp8_kernel", "is_fp8_fnuz()"),
)
_WEIGHT_UPDATES = (
    # Patched, to install the other patches once the scheduler has all its parts.
    (_SCHEDULER, "init_startup_timing_summary(...) is_initializing"),
    # Patched, to see each weight update before it begins.
    (_SCHEDULER, "_request_dispatcher"),
    ("srt.managers.io_struct:UpdateWeightFromDiskReqInput", "weight_version"),
    ("srt.managers.io_struct:UpdateWeightVersionReqInput", "new_version"),
    ("srt.managers.io_struct", "BeginWeightUpdateReqInput EndWeightUpdateReqInput"),
    ("srt.managers.io_struct", "ReleaseMemoryOccupationReqInput ResumeMemoryOccupationReqInput"),
    (_SCHEDULER, "weight_updater tree_cache forward_ct"),
    # Patched, to act in each step, between receiving requests and dispatching them.
    (_SCHEDULER, "request_receiver last_batch"),
    (_RECEIVER, "recv_requests(...)"),
    (_UPDATER, "_session offload_tags"),
    # Patched, to learn when the server's own caches hold no KV of earlier weights.
    ("srt.mem_cache.base_prefix_cache:BasePrefixCache", "reset(...)"),
)
_GENERATIONS = (
    # Patched, to tag a request that comes after an invalidation, and to learn its keys.
    (_SCHEDULER, "_maybe_namespace_elastic_radix_cache(req, ...) _add_request_to_queue(req, ...)"),
    ("srt.mem_cache.base_prefix_cache:BasePrefixCache", "checkpoint(req, ...)"),
    (_REQUEST, "extra_key cache_salt origin_input_ids output_ids session"),
    # Patched, also to keep a decode server from saving the KV of a fake transfer.
    (
        "srt.disaggregation.decode_kvcache_offload_manager:DecodeKVCacheOffloadManager",
        "offload_kv_cache(req, ...) cache_controller ongoing_backup",
    ),
    (_SCHEDULER, "decode_offload_manager"),
    (_REQUEST, "skip_radix_cache_insert"),
    # These drop the KV from before an invalidation.
    (_SCHEDULER, "flush_cache(empty_cache=) is_fully_idle() waiting_queue session_controller"),
    (_SCHEDULER, "on_idle(...)"),
    ("srt.session.session_controller:SessionController", "sessions"),
    ("srt.session.session_controller:Session", "streaming session_id"),
    ("srt.mem_cache.base_prefix_cache:BasePrefixCache", "release_session(session_id)"),
)
STORAGE = (
    *_IDENTITY,
    *_WEIGHT_UPDATES,
    *_GENERATIONS,
    # SGLang's keys for a request's pages.
    ("srt.mem_cache.radix_cache", "RadixKey(token_ids, extra_key, is_bigram, cache_salt=)"),
    ("srt.mem_cache.radix_cache:RadixKey", "page_aligned(page_size)"),
    ("srt.mem_cache.utils", "get_storage_hash_str(key, prior_hash, page_size)"),
    # These tell whether those keys cover all that decides a request's KV.
    (_REQUEST, "input_embeds positional_embed_overrides multimodal_inputs"),
    ("srt.managers.io_struct:TokenizedGenerateReqInput", "mm_inputs"),
    # The interface of a storage backend.
    (f"{_HICACHE}:HiCacheStorage", "batch_exists(keys, extra_info) on_host_pools_registered()"),
    (f"{_HICACHE}:HiCacheStorage", "batch_exists_v2(keys, pool_transfers, extra_info)"),
    (f"{_HICACHE}:HiCacheStorage", "batch_get_v1(keys, host_indices, extra_info)"),
    (f"{_HICACHE}:HiCacheStorage", "batch_set_v1(keys, host_indices, extra_info)"),
    (f"{_HICACHE}:HiCacheStorage", "batch_get_v2(transfers, extra_info)"),
    (f"{_HICACHE}:HiCacheStorage", "batch_set_v2(transfers, extra_info)"),
    (f"{_HICACHE}:HiCacheStorage", "register_mem_pool_host(mem_pool_host)"),
    (f"{_HICACHE}:HiCacheStorage", "register_mem_host_pool_v2(host_pool, host_pool_name)"),
    (f"{_HICACHE}:HiCacheStorageConfig", "tp_rank tp_size pp_rank pp_size dp_rank attn_cp_size"),
    (f"{_HICACHE}:HiCacheStorageConfig", "dcp_size is_mla_model model_name extra_config"),
    (f"{_HICACHE}:HiCacheStorageExtraInfo", "prefix_keys"),
    (f"{_HICACHE}:PoolHitPolicy", "ALL_PAGES TRAILING_PAGES BLOCK_GROUPS"),
    (f"{_HICACHE}:PoolName", "KV"),
    (_HICACHE, "PoolTransfer(name, host_indices, keys=, hit_policy=)"),
    (_HICACHE, "PoolTransferResult(kv_hit_pages, extra_pool_hit_pages, restorable_prefix_pages)"),
    ("srt.managers.cache_controller", "HiCacheController"),
    # Where a page lies in a host pool.
    ("srt.mem_cache.memory_pool_host", "LogicalHostPool"),
    ("srt.mem_cache.pool_host.base:HostKVCache", "size page_size layout dtype storage_format_tag"),
    ("srt.mem_cache.pool_host.mha:MHATokenToKVPoolHost", "get_page_buffer_meta(indices)"),
    ("srt.mem_cache.pool_host.mha:MHATokenToKVPoolHost", "head_num head_dim"),
)
TRANSFER = (
    *_IDENTITY,
    *_WEIGHT_UPDATES,
    *_GENERATIONS,
    # The interface of a transfer backend.
    (_CONNECTION, "KVArgs BaseKVManager BaseKVBootstrapServer"),
    (_CONNECTION, "KVTransferMetric(transfer_latency_s=, transfer_total_bytes=)"),
    (f"{_CONNECTION}:KVPoll", "Failed Bootstrapping WaitingForInput Transferring Success"),
    (f"{_CONNECTION}:BaseKVSender", "init(num_kv_indices, aux_index) pop_decode_prefix_len()"),
    (f"{_CONNECTION}:BaseKVSender", "send(kv_indices, state_indices, num_kv_tokens)"),
    (f"{_CONNECTION}:BaseKVSender", "poll() failure_exception() clear() abort()"),
    (f"{_CONNECTION}:BaseKVReceiver", "init(prefill_dp_rank) poll() failure_exception()"),
    (f"{_CONNECTION}:BaseKVReceiver", "clear() abort()"),
    (
        f"{_CONNECTION}:BaseKVReceiver",
        "send_metadata(kv_indices, aux_index, state_indices, decode_prefix_len)",
    ),
    # The schedulers also use these members of SGLang's own backends, which no base class has.
    ("srt.disaggregation.common.conn:CommonKVManager", "prefill_info_table deferred_bootstrap"),
    ("srt.disaggregation.common.conn:CommonKVManager", "submit_prefill_recompute(...)"),
    (
        "srt.disaggregation.common.conn",
        "KVTransferError(bootstrap_room, failure_reason, is_from_another_rank)",
    ),
    # These keep a copy from overtaking a forward pass that still writes the same blocks.
    ("srt.disaggregation.prefill:SchedulerDisaggregationPrefillMixin", "_next_send_wait_event"),
    ("srt.arg_groups.fields.schedule:Schedule", "launches_before_result"),
    ("srt.runtime_context", "get_schedule()"),
    (_SCHEDULER, "forward_stream device_module"),
    # The first token's buffers, the prompt, and where and how long to wait for the other server.
    (_SCHEDULER, "device disagg_metadata_buffers"),
    ("srt.disaggregation.utils:MetadataBuffers", "output_ids"),
    (_REQUEST, "origin_input_ids multimodal_inputs"),
    (_OPTIONS, "host dist_init_addr disaggregation_bootstrap_port"),
    (_PARALLEL, "attn_tp_rank attn_tp_size attn_dp_rank"),
    ("srt.utils.network:NetworkAddress", "parse(addr) host port"),
    ("srt.environ:envs", "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT"),
    ("srt.environ:envs", "SGLANG_DISAGGREGATION_WAITING_TIMEOUT"),
    # The features that the transfer backend refuses.
    (_OPTIONS, "enable_hisparse"),
    (_PARALLEL, "attn_cp_size attn_dcp_size enable_kv_cache_sharding"),
    ("srt.environ:envs", "SGLANG_DISAGG_STAGING_BUFFER"),
)
KV_ARGS = (
    *("kv_data_ptrs", "kv_data_lens", "kv_item_lens", "kv_cache_dtype_str", "kv_layout"),
    *("state_types", "state_data_ptrs", "state_data_lens", "state_item_lens"),
    *("aux_data_ptrs", "aux_data_lens", "aux_item_lens", "swa_kv_cache_layout"),
    *("page_size", "gpu_id", "num_draft_entries", "draft_kv_head_num"),
)
"""The fields of `KVArgs` that describe a rank's buffers. That class only annotates them."""

# Optional. Each is turned off with one line in the log.

_HOOKS = (
    ("srt.plugins.hook_registry:HookRegistry", "register(target, hook, hook_type)"),
    ("srt.plugins.hook_registry:HookType", "AROUND"),
)
LAUNCH_CHECK = OptionalAbility(
    "the pool checks this release only after the weights have loaded",
    (
        *_HOOKS,
        # Patched, to check this table before the launcher starts any scheduler.
        (_OPTIONS, "check_server_args(...) resolved_dict()"),
        (_OPTIONS, "hicache_storage_backend hicache_storage_backend_extra_config"),
        (_OPTIONS, "disaggregation_transfer_backend"),
    ),
)
TRANSFER_CHOICE = OptionalAbility(
    "the transfer backend ascend_store is not available",
    (
        *_HOOKS,
        # Patched, because SGLang has no registry of transfer backends.
        ("srt.disaggregation.utils", "TransferBackend get_kv_class(transfer_backend, class_type)"),
        ("srt.disaggregation.utils:KVClassType", "KVARGS MANAGER SENDER RECEIVER BOOTSTRAP_SERVER"),
        ("srt.server_args", "add_disagg_transfer_backend_choices"),
    ),
)
LIVE_DIGESTS = OptionalAbility(
    "servers do not share pages after a weight update or a sleep",
    (
        (_UPDATER, "_select_runners()"),
        (_OPTIONS, "elastic_ep_backend"),
        (_PARALLEL, "enable_dp_attention_local_control_broadcast"),
    ),
)
MEDIA_DIGESTS = OptionalAbility(
    "requests with media do not use the pool",
    (
        # A release without these lets a client's hash stand for an image.
        ("srt.multimodal.cache.identity", "resolve_multimodal_item_identity(feature=, ...)"),
        ("srt.managers.req_types:MultimodalDataItem", "cache_key format"),
        ("srt.managers.req_types:MultimodalProcessorOutput", "mm_items"),
    ),
)
REQUEST_TRACKING = OptionalAbility(
    "the pool does not count or explain this server's hits and misses",
    (
        # Patched, to see a request arrive, and to count its hits at its first step.
        (_SCHEDULER, "_prefetch_kvcache(req, ...) run_batch(batch, ...)"),
        # Patched, to know the request behind each lookup and each load.
        ("srt.managers.cache_controller:HiCacheController", "_storage_hit_query(operation, ...)"),
        ("srt.managers.cache_controller:HiCacheController", "_page_transfer(operation, ...)"),
        ("srt.managers.cache_controller:PrefetchOperation", "request_id last_hash prefix_keys"),
        # Set, so that a save names the pages before it.
        ("srt.mem_cache.unified_radix_cache:UnifiedRadixCache", "hicache_storage_pass_prefix_keys"),
        ("srt.managers.schedule_batch:ScheduleBatch", "reqs forward_mode"),
        ("srt.managers.schedule_batch:ForwardMode", "is_extend()"),
        (_REQUEST, "rid origin_input_ids output_ids full_untruncated_fill_ids extra_key"),
        (_REQUEST, "cache_salt cached_tokens_device cached_tokens_host cached_tokens_storage"),
    ),
)
STORAGE_METRICS = OptionalAbility(
    "SGLang's metrics lack the pool's page counts and bandwidth",
    (
        (
            "srt.observability.metrics_collector",
            "StorageMetrics(prefetch_pgs=, backup_pgs=, prefetch_bandwidth=, backup_bandwidth=)",
        ),
    ),
)
OPTIONAL_FOR_STORAGE = (LIVE_DIGESTS, MEDIA_DIGESTS, REQUEST_TRACKING, STORAGE_METRICS)
OPTIONAL_FOR_TRANSFER = (LIVE_DIGESTS,)
