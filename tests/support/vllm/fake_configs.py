"""The few parts of vLLM's configs that the adapter reads. tests/e2e/vllm has the real ones."""

import time
from dataclasses import dataclass, field

import pytest

from ascend_store.engines.vllm.identity import namespace_fields


@pytest.fixture(autouse=True)
def vllm_release(monkeypatch):
    monkeypatch.setattr(namespace_fields, "installed_versions", lambda: "vLLM 0.36.0")
    monkeypatch.setattr(namespace_fields, "_platform_package", lambda: "vllm")


@dataclass
class HfConfig:
    values: dict[str, object] = field(default_factory=dict)
    is_causal: bool = True

    def to_dict(self) -> dict[str, object]:
        return self.values


@dataclass
class ModelConfig:
    model: str = ""
    hf_config: HfConfig = field(default_factory=HfConfig)
    model_weights: str = ""
    revision: str | None = None
    architecture: str = "LlamaForCausalLM"
    runner_type: str = "generate"
    is_prefix_caching_supported: bool = True
    dtype: str = "torch.bfloat16"
    quantization: str | None = None
    quantization_config: dict[str, object] | None = None
    disable_sliding_window: bool = False
    max_model_len: int = 4096
    multimodal_config: None = None


@dataclass
class CacheConfig:
    cache_dtype: str = "auto"
    kv_cache_layout: str = "LBHNC"
    enable_prefix_caching: bool = True


@dataclass
class ParallelConfig:
    world_size: int = 1
    distributed_executor_backend: str = "mp"
    decode_context_parallel_size: int = 1
    prefill_context_parallel_size: int = 1
    cp_kv_cache_interleave_size: int = 1


@dataclass
class LoadConfig:
    load_format: str = "auto"
    download_dir: str | None = None


@dataclass
class SpeculativeConfig:
    draft_model_config: ModelConfig


@dataclass
class AttentionConfig:
    hisparse_config: object = None


@dataclass
class KVTransferConfig:
    kv_connector: str
    kv_role: str
    kv_connector_extra_config: dict[str, object]


@dataclass
class VllmConfig:
    model_config: ModelConfig = field(default_factory=ModelConfig)
    cache_config: CacheConfig = field(default_factory=CacheConfig)
    parallel_config: ParallelConfig = field(default_factory=ParallelConfig)
    load_config: LoadConfig = field(default_factory=LoadConfig)
    attention_config: AttentionConfig = field(default_factory=AttentionConfig)
    additional_config: dict[str, object] = field(default_factory=dict)
    speculative_config: SpeculativeConfig | None = None
    num_hash_lookahead_tokens: int = 0
    instance_id: str = field(default_factory=lambda: str(time.time_ns()))


@dataclass
class KVCacheGroup:
    manager_name: str
    block_size: int = 16
    sliding_window_reach: int = 0
    prefix_cacheable: bool = True
    dcp_sharded: bool = True
    host_resident: bool = False
    enable_kv_transfer: bool = True
    layer_names: tuple[str, ...] = ("layers.0.attn",)

    @property
    def manager_cls(self) -> type:
        return type(self.manager_name, (), {})


@dataclass
class KVCacheConfig:
    kv_cache_groups: list[KVCacheGroup]
    hash_block_size: int = 16


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str
    is_3d_lora_weight: bool = False
