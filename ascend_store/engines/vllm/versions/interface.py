"""What the adapter relies on in every version of vLLM."""

BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
CONNECTOR = f"{BASE}:KVConnectorBase_V1"
CORE = "vllm.v1.engine.core:EngineCore"
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
STEP = "vllm.v1.core.sched.output:SchedulerOutput"
REQUEST = "vllm.v1.request:Request"
CACHE = "vllm.v1.kv_cache_interface"
ALWAYS_NEEDED = (
    (BASE, "KVConnectorWorkerMetadata SupportsHMA"),
    (CONNECTOR, "on_new_request build_connector_worker_meta update_connector_output reset_cache"),
    (CORE, "collective_rpc reset_prefix_cache reset_encoder_cache _reset_caches sleep post_step"),
    (CORE, "resume_scheduler add_lora remove_lora abort_requests get_supported_tasks"),
    (f"{CORE}Proc", "run_busy_loop _notify_idle_state_callbacks"),
    (SCHEDULER, "recompute_kv_load_failures failed_recving_kv_req_ids kv_cache_manager"),
    (SCHEDULER, "enable_kv_cache_events kv_event_publisher"),
    (STEP, "preempted_req_ids"),
    (REQUEST, "block_hashes mm_features"),
    ("vllm.v1.executor:Executor", "get_kv_connector_handshake_metadata"),
    ("vllm.v1.core.kv_cache_utils", "hash_block_tokens"),
)
