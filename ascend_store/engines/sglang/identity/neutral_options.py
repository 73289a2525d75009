"""The server options and environment variables that are known not to change a page's KV.

All others are part of the namespace. So servers that differ in an option from a later release share
no pages until that option is listed here. An option that only picks another kernel for the same
computation at the same precision is listed, as are the parallel sizes: these change only the
rounding.
"""

import re

_SERVING = """
    admin_api_key allow_auto_truncate api_key asr_max_buffer_seconds asr_max_concurrent_sessions
    batch_notify_size chat_template checkpoint_prepare_on_startup completion_template
    constrained_json_disable_any_whitespace constrained_json_max_whitespace_cnt
    constrained_json_whitespace_pattern default_chat_template_kwargs detokenizer_worker_num
    disable_tokenizer_batch_decode dynamic_batch_tokenizer_batch_size
    dynamic_batch_tokenizer_batch_timeout enable_cache_report enable_dynamic_batch_tokenizer
    enable_http2 enable_http_worker_reuseport enable_response_store enable_ssl_refresh
    enable_streaming_session enable_strict_thinking enable_tokenizer_batch_encode fastapi_root_path
    file_storage_path grpc_mode grpc_port grpc_response_timeout_secs grpc_worker_threads
    hf_chat_template_name host http2_initial_connection_window_size http2_max_concurrent_streams
    incremental_streaming_output inkling2_tool_call_author_name_mode port preferred_sampling_params
    reasoning_parser return_input_ids return_output_ids sampling_defaults served_model_name sidecar
    sidecar_args skip_server_warmup skip_tokenizer_init ssl_ca_certs ssl_certfile ssl_keyfile
    ssl_keyfile_password stream_interval stream_response_default_include_usage strip_thinking_cache
    tokenizer_backend tokenizer_mode tokenizer_path tokenizer_worker_num tool_call_parser
    tool_server trust_request_chat_template warmups weight_version
"""
_SAMPLING_AND_OUTPUT = """
    aux_hidden_state_capture disable_normalize_embedding enable_custom_logit_processor
    enable_fp32_lm_head enable_prefill_weight_versions enable_return_aux_hidden_states
    enable_return_hidden_states enable_return_indexer_topk enable_return_routed_experts
    enable_watermark grammar_backend mlx_enable_sampling random_seed
    return_aux_hidden_state_layer_ids return_hidden_states_mode sampling_backend
    sampling_mask_max_tokens watermark_algorithm watermark_config watermark_context_history_size
    watermark_context_window watermark_default_enabled watermark_enforce_all watermark_key
    watermark_key_b watermark_keys watermark_max_probability watermark_mixing_probability
    watermark_ngram_len watermark_num_candidates watermark_skip_first_ngram_calls
"""
_OBSERVABILITY = """
    bucket_e2e_request_latency bucket_inter_token_latency bucket_time_to_first_token
    crash_dump_folder debug_tensor_dump_layers debug_tensor_dump_output_folder decode_log_interval
    enable_forward_pass_metrics enable_layerwise_nvtx_marker enable_metrics
    enable_metrics_for_all_schedulers enable_mfu_metrics enable_request_time_stats_logging
    enable_trace export_metrics_to_file export_metrics_to_file_dir extra_metric_labels
    forward_pass_metrics_ipc_name forward_pass_metrics_worker_id gc_warning_threshold_secs
    generation_tokens_buckets kv_canary kv_canary_real_data kv_canary_sweep_interval
    kv_events_config load_publish_endpoint load_snapshot_publish_interval log_level log_level_http
    log_requests log_requests_format log_requests_level log_requests_target log_schedule_decisions
    msprobe_dump_config otlp_service_name otlp_traces_endpoint prompt_tokens_buckets stat_loggers
    tokenizer_metrics_allowed_custom_labels tokenizer_metrics_custom_labels_header trace_modules
    uvicorn_access_log_exclude_prefixes
"""
_PROCESSES = """
    base_gpu_id custom_sigquit_handler gc_freeze_on_idle_secs gc_threshold gpu_id_step numa_node
    sleep_on_idle soft_watchdog_timeout use_ray watchdog_timeout
"""
_SCHEDULING = """
    abort_on_priority_when_disabled chunked_prefill_size default_priority_value
    disable_chunked_prefix_cache disable_overlap_schedule disable_priority_preemption
    enable_dynamic_chunking enable_mixed_chunk enable_prefill_delayer enable_priority_scheduling
    enable_single_batch_overlap enable_two_batch_overlap enable_uniboost_gamma_ada
    mamba_full_memory_ratio max_mamba_cache_size max_prefill_tokens max_queued_requests
    max_running_requests max_running_requests_cap max_total_tokens mem_fraction_static
    min_free_slots_delay num_continuous_decode_steps prefill_decode_interval
    prefill_decode_interval_min_bs prefill_delayer_fill_ratio prefill_delayer_forward_passes_buckets
    prefill_delayer_kv_high_watermark prefill_delayer_max_delay_ms prefill_delayer_max_delay_passes
    prefill_delayer_mode prefill_delayer_queue_min_ratio prefill_delayer_stall_ticks
    prefill_delayer_token_usage_low_watermark prefill_delayer_ttft_ticks
    prefill_delayer_wait_seconds_buckets prefill_max_requests
    priority_scheduling_preemption_threshold retraction_policy schedule_conservativeness
    schedule_low_priority_values_first schedule_policy scheduler_recv_interval
    shortest_prefill_aging_factor swa_full_tokens_ratio swa_prefix_tails
    tbo_token_distribution_threshold uniboost_gamma
"""
_CACHES_AND_OFFLOADING = """
    cpu_offload_gb decode_state_free_radix_default disable_mamba_decode_tracking disable_radix_cache
    enable_draft_weights_cpu_backup enable_flexkv enable_hierarchical_cache enable_linker_mla_dedup
    enable_lmcache enable_memory_saver enable_session_radix_cache
    enable_unified_cache_external_linker enable_weights_cpu_backup flexkv_config_file
    hicache_host_memory_fraction hicache_host_memory_mode hicache_io_backend hicache_ratio
    hicache_size hicache_storage_backend hicache_storage_backend_extra_config
    hicache_storage_head_partition hicache_storage_key_scheme hicache_storage_layer_partition
    hicache_storage_prefetch_policy hicache_storage_prefetch_retry_max_attempts
    hicache_storage_prefetch_retry_poll_interval hicache_write_policy hybrid_cache_checkpoints_level
    int8_mamba_ckpt_size lmcache_config_file mamba_max_states_per_path mamba_radix_cache_strategy
    mamba_track_interval offload_group_size offload_mode offload_num_in_group offload_prefetch_step
    ple_offload_backend ple_offload_dir ple_offload_embedding radix_cache_backend
    radix_eviction_policy radix_eviction_policy_config unified_cache_external_linker_backend
    unified_cache_external_linker_config uses_mamba_radix_cache
"""
_PARALLELISM = """
    attn_cp_size attn_dp_size boundary_reduction cp_strategy dcp_comm_backend dcp_replicate_q_proj
    dcp_size dense_dwdp_size disable_aiter_allreduce_fusion_in_decode
    disable_aiter_allreduce_fusion_in_prefill disable_attn_tp_gather disable_custom_all_reduce
    dist_init_addr dist_timeout dp_size dwdp_size elastic_ep_initial_size
    enable_aiter_allreduce_fusion enable_attn_tp_input_scattered enable_cp_decode_attn_tp
    enable_cp_tp_group_sharing enable_dense_mlp_attn_tp enable_dp_attention
    enable_dp_attention_local_control_broadcast enable_dp_lm_head enable_layernorm_sp
    enable_megamoe_for_layernorm_sp enable_mscclpp enable_nccl_nvls enable_p2p_check
    enable_prefill_cp enable_shared_experts_attn_tp enable_symm_mem enable_torch_symm_mem
    enable_tp_lm_head_all_to_all enforce_disable_flashinfer_allreduce_fusion ep_join_rank_offset
    ep_size flashinfer_allreduce_fusion_backend gated_launch_port layernorm_sp_min_tokens
    lm_head_vp_size load_balance_method max_ep_size moe_dense_tp_size moe_dp_size nccl_port nnodes
    node_rank pp_async_batch_depth pp_max_micro_batch_size pp_size pre_warm_nccl
    shared_experts_dwdp_size shared_experts_tp_size tp_size
"""
_EXPERT_PLACEMENT = """
    deepep_config deepep_mode deepep_v2_mode elastic_ep_backend elastic_ep_retiree_lifecycle
    elastic_ep_reuse_cuda_graph elastic_ep_scale_timeout enable_elastic_expert_backup enable_eplb
    enable_paged_experts enable_waterfill ep_dispatch_algorithm ep_join_mode
    ep_num_redundant_experts eplb_algorithm eplb_min_rebalancing_utilization_threshold
    eplb_rebalance_layers_per_chunk eplb_rebalance_num_iterations expert_balancedness_report_mode
    expert_distribution_recorder_buffer_size expert_distribution_recorder_mode init_expert_location
    kt_cpuinfer kt_threadpool_count moe_a2a_backend mooncake_ib_device paged_experts_enable_disk
    paged_experts_host_memory_gb paged_experts_num_resident
"""
_KERNELS = """
    bf16_gemm_backend cuda_graph_backend_decode cuda_graph_backend_prefill cuda_graph_bs_decode
    cuda_graph_bs_prefill cuda_graph_config cuda_graph_max_bs_decode cuda_graph_max_bs_prefill
    cuda_graph_max_seq_len_prefill cuda_graph_persistence cuda_graph_persistence_config
    cuda_graph_prefill_max_context debug_cuda_graph disable_cuda_graph disable_cuda_graph_padding
    disable_decode_cuda_graph disable_flashinfer_autotune disable_prefill_cuda_graph
    disable_shared_experts_fusion enable_cudagraph_gc enable_fused_moe_sum_all_reduce
    enable_profile_cuda_graph enable_torch_compile enable_torch_compile_debug_mode
    enforce_shared_experts_fusion flashinfer_autotune_skip_ops fp4_gemm_runner_backend
    fp8_gemm_runner_backend moe_runner_backend torch_compile_max_bs triton_attention_num_kv_splits
    triton_attention_split_tile_size
"""
_DISAGGREGATION = """
    disaggregation_bootstrap_port disaggregation_decode_allocation_policy
    disaggregation_decode_enable_offload_kvcache disaggregation_decode_enable_radix_cache
    disaggregation_decode_extra_slots disaggregation_decode_first_token_stream
    disaggregation_decode_host_receive_threshold disaggregation_decode_polling_interval
    disaggregation_decode_radix_cache_prompt_only disaggregation_decode_retraction_backup
    disaggregation_enable_kv_checksum disaggregation_ib_device disaggregation_max_top_logprobs_num
    disaggregation_mode disaggregation_transfer_backend enable_adaptive_dispatch_to_encoder
    enable_pd_role_switch encoder_bootstrap_port encoder_register_urls encoder_transfer_backend
    encoder_urls num_reserved_decode_tokens optimistic_prefill_attempts
"""
_MEDIA_TRANSPORT = """
    allow_local_media_files allow_private_media_hosts allowed_local_media_paths
    allowed_media_domains enable_broadcast_mm_inputs_process enable_mm_global_cache
    enable_prefix_mm_cache limit_mm_data_per_request media_url_max_file_size_mb media_url_timeout
    mm_enable_dp_encoder mm_feature_transport mm_global_cache_backend mm_io_worker_num
    mm_preprocess_cache_size_mb mm_processor_worker_num trust_mm_content_hashes
"""
_ADAPTER_SLOTS = """
    device_lora_eviction_policy enable_lora enable_lora_overlap_loading lora_backend
    lora_drain_wait_threshold max_device_loras max_host_loras max_lora_chunk_size max_lora_rank
"""
_SPECULATION = """
    decoupled_spec_bind_endpoint decoupled_spec_connect_endpoints decoupled_spec_rank spec_trace_dir
    speculative_accept_threshold_acc speculative_accept_threshold_single speculative_adaptive
    speculative_adaptive_config speculative_attention_mode speculative_boundary_reduction
    speculative_dflash_block_size speculative_dfly_block_size speculative_domino_candidate_pool_size
    speculative_dspark_align_verify_tokens_to_graph_tier speculative_dspark_block_size
    speculative_dspark_confidence_sts_path speculative_dspark_lm_head_dtype
    speculative_dspark_sps_table_path speculative_eagle_topk speculative_moe_a2a_backend
    speculative_moe_runner_backend speculative_ngram_capacity
    speculative_ngram_external_corpus_max_tokens speculative_ngram_external_corpus_path
    speculative_ngram_external_sam_budget speculative_ngram_match_type
    speculative_ngram_max_bfs_breadth speculative_ngram_max_trie_depth
    speculative_ngram_min_bfs_breadth speculative_num_draft_tokens speculative_num_steps
    speculative_token_map speculative_use_block_verification speculative_use_rejection_sampling
"""
_LOADING = """
    delete_ckpt_after_loading download_dir engine_info_bootstrap_port model_checksum
    modelexpress_config modelopt_checkpoint_save_path modelopt_export_path
    remote_instance_weight_loader_backend remote_instance_weight_loader_seed_instance_ip
    remote_instance_weight_loader_seed_instance_service_port
    remote_instance_weight_loader_send_weights_group_ports
    remote_instance_weight_loader_start_seed_via_transfer_engine startup_weight_load_mode
    weight_cache_socket weight_cache_timeout weight_cache_transport weight_loader_disable_mmap
    weight_loader_drop_cache_after_load weight_loader_prefetch_checkpoints
    weight_loader_prefetch_num_threads checkpoint_engine_wait_weights_before_ready
    model_loader_extra_config
"""
_COUNTED_BY_EFFECT = """
    attention_backend context_length decode_attention_backend decrypted_config_file
    decrypted_draft_config_file device dtype hicache_mem_layout json_model_override_args
    kt_weight_path load_format lora_paths mm_process_config model_path
    modelopt_checkpoint_restore_path page_size prefill_attention_backend quantization
    quantization_param_path revision speculative_algorithm speculative_draft_load_format
    speculative_draft_model_path speculative_draft_model_revision trust_remote_code uno_lora_path
"""
"""The options whose values are left out of the namespace, because their effect is in it.

For `model_path`, for example, the namespace has a digest of the weight files and not the path.
"""

HARMLESS_OPTIONS = frozenset(
    name
    for names in (
        _SERVING,
        _SAMPLING_AND_OUTPUT,
        _OBSERVABILITY,
        _PROCESSES,
        _SCHEDULING,
        _CACHES_AND_OFFLOADING,
        _PARALLELISM,
        _EXPERT_PLACEMENT,
        _KERNELS,
        _DISAGGREGATION,
        _MEDIA_TRANSPORT,
        _ADAPTER_SLOTS,
        _SPECULATION,
        _LOADING,
        _COUNTED_BY_EFFECT,
    )
    for name in names.split()
)

HARMLESS_VARIABLES = re.compile(
    r"SGLANG_(?!\w*(INT8|FP8|BF16))(\w+_)?"
    r"(LOG|LOGGING|TRACE|PROFILE|PROFILER|METRICS|DUMP|TIMEOUT|INTERVAL|WATCHDOG|PORT"
    r"|IP|DIR|RANK|SEED|API_KEY|THREADS|AFFINITY|NUMA|HEALTH|WARMUP|WORKSPACE|MB|GB|OTLP|ZMQ|HTTP"
    r"|GRPC|UVICORN|RAY|HICACHE|DISAGG|DISAGGREGATION|MOONCAKE|NIXL|SCHEDULER|GRAMMAR|PRECOMPILE"
    r"|HUGEPAGE|PP|SYMM_MEM|DISPATCH_TOKENS)(_\w+)?"
    r"|SGLANG_(RUN_ID|PLUGINS|DISABLED_MODEL_ARCHS|ENABLE_TORCH_COMPILE|USE_MODELSCOPE|SPEC_TP_SYNC"
    r"|CHUNKED_PREFIX_CACHE_THRESHOLD|ALLOW_OVERWRITE_LONGER_CONTEXT_LEN|ZBAL_BOOTSTRAP_URL)"
)
"""Matches the names of the `SGLANG_` environment variables that are left out of the namespace.

They set an address, a secret or a limit, or configure a part of SGLang that computes no KV.
"""
