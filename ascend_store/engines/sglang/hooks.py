"""The one table of everything that the integration patches, calls or reads in SGLang.

`PATCHES` lists every method that is wrapped and every attribute that is written, with the reason
and with what would go wrong without it. The lists below it add what is only called or read. The
start-up check compares all of this with the installed SGLang. If a required part is missing, the
server fails to start. If an optional part is missing, that ability is disabled with a log line.

Modules are named without the leading `sglang.`. `ascend_store.engines.installed` explains the
notation for signatures.
"""

from dataclasses import dataclass
from functools import cached_property

from ascend_store.engines.installed import Needs, missing
from ascend_store.engines.patching import Call, Patch, Patcher, needs_of

PACKAGE = "sglang."
_SCHEDULER = "srt.managers.scheduler:Scheduler"
_REQUEST = "srt.managers.scheduler:Req"
_UPDATER = "srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_RECEIVER = "srt.managers.scheduler_components.request_receiver:SchedulerRequestReceiver"
_OPTIONS = "srt.server_args:ServerArgs"
_PARALLEL = "srt.arg_groups.fields.parallel:Parallel"
_HICACHE = "srt.mem_cache.hicache_storage"
_CONNECTION = "srt.disaggregation.base.conn"
_PREFIX_CACHE = "srt.mem_cache.base_prefix_cache:BasePrefixCache"
_CONTROLLER = "srt.managers.cache_controller:HiCacheController"
_OPERATION = "srt.managers.cache_controller:PrefetchOperation"
_OFFLOADER = "srt.disaggregation.decode_kvcache_offload_manager:DecodeKVCacheOffloadManager"

_SCHEDULER_PATCHES = (
    Patch(
        _SCHEDULER,
        "init_startup_timing_summary",
        why="To patch at the constructor's end, since a backend is created before its targets.",
        if_missing="No other patch of the scheduler is applied, and the pool is never used.",
    ),
    Patch(
        _SCHEDULER,
        "request_receiver",
        signature="",
        why="Replaced by a proxy, to act in each step before the new requests are dispatched.",
        if_missing="Digests are never adopted, and invalidations do not reach SGLang's caches.",
    ),
    Patch(
        _SCHEDULER,
        "_request_dispatcher",
        signature="",
        why="To see each weight update before it begins, and to receive `NewGeneration`.",
        if_missing="KV of new weights is stored under the name of the old ones.",
    ),
    *(
        Patch(
            _SCHEDULER,
            name,
            signature="(recv_req, ...)",
            why="To see the media of a request that is batched or deferred. A `Req` has none yet.",
            if_missing="Such requests do not use the pool.",
        )
        for name in ("handle_generate_request", "handle_embedding_request")
    ),
    Patch(
        _SCHEDULER,
        "_maybe_namespace_elastic_radix_cache",
        signature="(req, ...)",
        why="To tag each request. It runs once for each, before anything reads its `extra_key`.",
        if_missing="Requests reuse KV from before an invalidation, and unverified input is stored.",
    ),
    Patch(
        _SCHEDULER,
        "_add_request_to_queue",
        signature="(req, ...)",
        why="To learn the pool's keys for a tagged request's prompt before its lookup.",
        if_missing="After an invalidation, requests miss until the caches are flushed.",
    ),
    Patch(
        _SCHEDULER,
        "on_idle",
        why="To flush the KV from before an invalidation, after which requests need no tag.",
        if_missing="Requests stay tagged, and the older KV stays until it is evicted.",
    ),
    Patch(
        _PREFIX_CACHE,
        "checkpoint",
        signature="(req, ...)",
        why="To learn the pool's keys for a tagged request's output before it is saved.",
        if_missing="After an invalidation, output is not saved until the caches are flushed.",
    ),
    Patch(
        _PREFIX_CACHE,
        "reset",
        why="To learn when SGLang's caches hold no KV of earlier weights or generations.",
        if_missing="Nothing is saved after a weight update.",
    ),
    Patch(
        _OFFLOADER,
        "offload_kv_cache",
        signature="(req, ...)",
        why="To learn the keys of a decode server's output, and to skip KV that must not be saved.",
        if_missing="The KV of a fake transfer is stored as if it had been computed.",
    ),
    Patch(
        _REQUEST,
        "extra_key",
        signature="",
        why="A tag is appended, since requests with different values never share cached KV.",
        if_missing="Requests reuse KV from before an invalidation.",
    ),
    Patch(
        _REQUEST,
        "skip_radix_cache_insert",
        signature="",
        why="Set to keep a request's KV out of SGLang's cache, and so out of the pool.",
        if_missing="KV that a hint forbids storing, or of unverified weights, is stored.",
    ),
)
_REQUEST_TRACKING_PATCHES = (
    Patch(
        _SCHEDULER,
        "_prefetch_kvcache",
        signature="(req, ...)",
        why="To see a request arrive. SGLang gives a storage backend only keys.",
        if_missing="The node sees no requests, so it can neither count nor explain their misses.",
    ),
    Patch(
        _SCHEDULER,
        "run_batch",
        signature="(batch, ...)",
        why="To count a request's hits and misses at its first forward pass.",
        if_missing="The node gets no statistics of requests.",
    ),
    Patch(
        _CONTROLLER,
        "_storage_hit_query",
        signature="(operation, ...)",
        why="To know the request behind each lookup.",
        if_missing="Every miss is counted as `bypassed`.",
    ),
    Patch(
        _CONTROLLER,
        "_page_transfer",
        signature="(operation, ...)",
        why="To know the request behind each load.",
        if_missing="A failed load is counted as `bypassed`.",
    ),
    Patch(
        _OPERATION,
        "prefix_keys",
        signature="",
        why="Overwritten with the whole chain, since SGLang leaves out its last tree node's keys.",
        if_missing="The node sees incomplete chains, which mislead its eviction policy.",
    ),
    Patch(
        "srt.mem_cache.unified_radix_cache:UnifiedRadixCache",
        "hicache_storage_pass_prefix_keys",
        signature="",
        why="Set, so that a save names the pages before it.",
        if_missing="The node does not know the parent of a save's first page.",
    ),
)
_ANSWER_PATCHES = (
    Patch(
        _SCHEDULER,
        "process_batch_result",
        signature="(batch, ...)",
        why="To see a request finish, and report its answer's length and finish reason.",
        if_missing="The node's eviction policy predicts reuse from the prompts alone.",
    ),
)
_TRANSFER_REQUEST_PATCHES = (
    Patch(
        "srt.disaggregation.prefill:PrefillBootstrapQueue",
        "create_sender",
        signature="(req, ...)",
        why="To know the request of each sender, which is given only a room number.",
        if_missing="Two prompts in one room go unnoticed, and the KV counts as invalidated.",
    ),
    Patch(
        "srt.disaggregation.decode:DecodePreallocQueue",
        "_create_receiver_and_enqueue",
        signature="(req, ...)",
        why="To know the request of each receiver, which is given only a room number.",
        if_missing="Two prompts in one room go unnoticed, and unverified KV stops all saves.",
    ),
)

# The plugin applies these three in every SGLang process, whether or not the server uses the pool.
CHECK_SERVER_ARGS = Patch(
    _OPTIONS,
    "check_server_args",
    why="To check this table before the launcher starts any scheduler.",
    if_missing="A release that does not fit is refused only after the weights have loaded.",
)
GET_KV_CLASS = Patch(
    "srt.disaggregation.utils",
    "get_kv_class",
    signature="(transfer_backend, class_type)",
    why="To supply the transfer backend's classes. SGLang has no registry of transfer backends.",
    if_missing="A server that names the transfer backend fails to start.",
)
TRANSFER_BACKEND_MEMBER = Patch(
    "srt.disaggregation.utils:TransferBackend",
    "_value2member_map_",
    signature="",
    why="To forge a member of this enum, into which SGLang converts the option's value.",
    if_missing="A server that names the transfer backend fails to start with a ValueError.",
)

PATCHES = (
    *_SCHEDULER_PATCHES,
    *_REQUEST_TRACKING_PATCHES,
    *_ANSWER_PATCHES,
    *_TRANSFER_REQUEST_PATCHES,
    CHECK_SERVER_ARGS,
    GET_KV_CLASS,
    TRANSFER_BACKEND_MEMBER,
)
patcher = Patcher(PATCHES)
"""The process's only patcher, so that no two parts of the integration can wrap one method."""


def register_hook(patch: Patch, around: Call) -> None:
    """Have SGLang's plugin system call `around(original, ...)` in place of a function."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = f"{PACKAGE}{patch.owner.replace(':', '.')}.{patch.name}"
    HookRegistry.register(target, around, HookType.AROUND)


@dataclass
class OptionalAbility:
    """A feature that is disabled if the installed SGLang lacks the APIs that it needs."""

    consequence: str
    """What the user loses without this feature. The log line starts with this text."""
    needs: Needs

    @cached_property
    def lacks(self) -> list[str]:
        """The names of the SGLang symbols that this feature needs, and that the installed SGLang
        lacks.
        """
        return missing(self.needs, PACKAGE)

    @property
    def fits(self) -> bool:
        return not self.lacks


# Required. A server that names the storage backend or the transfer backend is refused without them.

_IDENTITY = (
    # These determine the bytes of the cache, and so which servers may share it.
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
    # These show when the weights change, and whether KV of earlier weights is still cached.
    ("srt.managers.io_struct:UpdateWeightFromDiskReqInput", "weight_version"),
    ("srt.managers.io_struct:UpdateWeightVersionReqInput", "new_version"),
    ("srt.managers.io_struct", "BeginWeightUpdateReqInput EndWeightUpdateReqInput"),
    ("srt.managers.io_struct", "ReleaseMemoryOccupationReqInput ResumeMemoryOccupationReqInput"),
    (_SCHEDULER, "is_initializing weight_updater tree_cache forward_ct last_batch"),
    (_RECEIVER, "recv_requests(...)"),
    (_UPDATER, "_session offload_tags"),
)
_GENERATIONS = (
    # These give the keys of a request that comes after an invalidation.
    (_REQUEST, "cache_salt origin_input_ids output_ids session"),
    # These drop the KV from before an invalidation.
    (_SCHEDULER, "flush_cache(empty_cache=) is_fully_idle() waiting_queue session_controller"),
    (_SCHEDULER, "decode_offload_manager"),
    (_OFFLOADER, "cache_controller ongoing_backup"),
    ("srt.session.session_controller:SessionController", "sessions"),
    ("srt.session.session_controller:Session", "streaming session_id"),
    (_PREFIX_CACHE, "release_session(session_id)"),
)
STORAGE = (
    *needs_of(_SCHEDULER_PATCHES),
    *_IDENTITY,
    *_WEIGHT_UPDATES,
    *_GENERATIONS,
    # SGLang's keys for a request's pages.
    ("srt.mem_cache.radix_cache", "RadixKey(token_ids, extra_key, is_bigram, cache_salt=)"),
    ("srt.mem_cache.radix_cache:RadixKey", "page_aligned(page_size)"),
    ("srt.mem_cache.utils", "get_storage_hash_str(key, prior_hash, page_size)"),
    # These show whether those keys cover everything that determines a request's KV.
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
    # A page's addresses in a host pool.
    ("srt.mem_cache.memory_pool_host", "LogicalHostPool"),
    ("srt.mem_cache.pool_host.base:HostKVCache", "size page_size layout dtype storage_format_tag"),
    ("srt.mem_cache.pool_host.mha:MHATokenToKVPoolHost", "get_page_buffer_meta(indices)"),
    ("srt.mem_cache.pool_host.mha:MHATokenToKVPoolHost", "head_num head_dim"),
)
TRANSFER = (
    *needs_of(_SCHEDULER_PATCHES),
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
"""The fields of SGLang's `KVArgs` that describe a rank's buffers. That class declares them only as
type annotations, with no values.
"""

# Optional. Each is turned off with one line in the log.

_HOOKS = (
    ("srt.plugins.hook_registry:HookRegistry", "register(target, hook, hook_type)"),
    ("srt.plugins.hook_registry:HookType", "AROUND"),
)
LAUNCH_CHECK = OptionalAbility(
    "the pool checks this release only after the weights have loaded",
    (
        *_HOOKS,
        *needs_of([CHECK_SERVER_ARGS]),
        (_OPTIONS, "resolved_dict()"),
        (_OPTIONS, "hicache_storage_backend hicache_storage_backend_extra_config"),
        (_OPTIONS, "disaggregation_transfer_backend"),
    ),
)
TRANSFER_CHOICE = OptionalAbility(
    "the transfer backend ascend_store is not available",
    (
        *_HOOKS,
        *needs_of([GET_KV_CLASS, TRANSFER_BACKEND_MEMBER]),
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
        *needs_of(_REQUEST_TRACKING_PATCHES),
        (_OPERATION, "request_id last_hash"),
        ("srt.managers.schedule_batch:ScheduleBatch", "reqs forward_mode"),
        ("srt.managers.schedule_batch:ForwardMode", "is_extend()"),
        (_REQUEST, "rid origin_input_ids output_ids full_untruncated_fill_ids extra_key"),
        (_REQUEST, "cache_salt cached_tokens_device cached_tokens_host cached_tokens_storage"),
    ),
)
ANSWERS = OptionalAbility(
    "the pool's eviction does not learn from this server's answers",
    (
        *needs_of(_ANSWER_PATCHES),
        (_SCHEDULER, "tokenizer"),
        (_REQUEST, "finished_reason"),
        ("srt.managers.req_types:BaseFinishReason", "to_json()"),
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
TRANSFER_REQUESTS = OptionalAbility(
    "a transfer cannot check that both servers have the same prompt and invalidations",
    needs_of(_TRANSFER_REQUEST_PATCHES),
)
OPTIONAL_FOR_STORAGE = (LIVE_DIGESTS, MEDIA_DIGESTS, REQUEST_TRACKING, ANSWERS, STORAGE_METRICS)
OPTIONAL_FOR_TRANSFER = (LIVE_DIGESTS, TRANSFER_REQUESTS)
