"""Test each form of cache that vllm-ascend 0.35 registers, built by its own code on the CPU.

tests/e2e/vllm_023 has the forms of the stable release.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import (
    KVCacheConfig,
    KVCacheGroup,
    KVCacheTensor,
    MambaSpec,
    ManagerConfig,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from tests.support.devices.wheels import LATEST, Lifted
from tests.support.nodes import Nodes
from tests.support.vllm.ascend_ranks import (
    HEADS,
    NUM_BLOCKS,
    Ranks,
    attention,
    check_plugins,
    engine_config,
    round_trip,
)

KERNEL_BLOCK = 128
CONV = (2 * 16, 2 * 16, HEADS * 16)  # Q, K and V


@pytest.fixture(scope="module")
def config(model, tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("pool")) as node:
        node.serve()
        yield engine_config(model("llama"), node)


class Allocator:
    """vllm-ascend's allocator, with its queries about the chip and the model stubbed."""

    def __init__(self):
        self.config, self.on = None, set()
        switches = "enable_sfa enable_fa_quant is_c8_mxfp_kv_quant is_qfa_int8_kv_quant "
        switches += "requires_contiguous_pa_kv_cache _uses_single_raw_mla_cache"
        self.real = Lifted(
            LATEST,
            **{name: lambda *_, name=name: name in self.on for name in switches.split()},
            get_current_vllm_config=lambda: self.config,
            get_current_vllm_config_or_none=lambda: self.config,
            get_layers_from_vllm_config=lambda *_: self.layers,
            MLAAttention=SimpleNamespace,
            KVPPConfig=SimpleNamespace(from_vllm_config=lambda _: SimpleNamespace(size=1)),
            build_qwen4_kv_cache_layout=lambda *_: None,
            get_layerwise_reuse_layout=lambda _: None,
            register_backend=lambda *_: lambda backend: backend,
            vllm_version_is=lambda version: version == "0.35.0",
        )

    def gqa(self, tp, block_size=KERNEL_BLOCK, dtype=torch.bfloat16, **fields):
        spec = self.real("core.kv_cache_compat", "FullAttentionSpec")(
            block_size=block_size, num_kv_heads=HEADS // tp, head_size=64, dtype=dtype, **fields
        )
        return spec, attention(self.real("attention.attention_v1", "AscendAttentionBackend"))

    def packed(self, tp, module, function):
        spec, layer = self.gqa(tp)
        return self.real(f"attention.{module}", function)(spec), layer

    def minimax(self, tp):
        spec, layer = self.gqa(tp, dtype=torch.int8)
        return self.real("core.kv_cache_interface", "AscendMiniMaxM3Int8CacheSpec")(
            **vars(spec)
        ), layer

    def mla(self, tp, rope=16, block_size=KERNEL_BLOCK, fused=False, backend=None, **fields):
        fields = {"head_size": 64 + rope, "dtype": torch.bfloat16} | fields
        spec = self.real("core.kv_cache_interface", "AscendMLAAttentionSpec")(
            block_size=block_size, num_kv_heads=1, num_query_heads=16 // tp, **fields
        )
        backend = self.real(*backend or ("attention.mla_v1", "AscendMLABackend"))
        impl = SimpleNamespace(use_flashmla=fused)
        return spec, attention(backend, kv_lora_rank=64, qk_rope_head_dim=rope, impl=impl)

    def compressed(self, tp, ratio, **fields):
        backend = "attention.dsa_v1", "AscendDSABackend"
        return self.mla(tp, 0, 128 * 2, backend=backend, tokens_per_state=ratio, **fields)

    def indexer(self, has_scales=False, shards=1):
        scales = {"dtype": torch.int8, "scale_dim": 1, "scale_dtype": torch.float16}
        spec = self.real("core.kv_cache_interface", "AscendSFAIndexerCacheSpec")(
            block_size=KERNEL_BLOCK * shards,
            num_kv_heads=1,
            head_size=32,
            indexer_cp_size=shards,
            max_tp_shards=shards,
            **scales if has_scales else {"dtype": torch.bfloat16},
        )
        return spec, attention(self.real("attention.indexer", "AscendSFAIndexerBackend"))

    def state(self, tp, page_bytes, block_size, has_ssm=True):
        shapes = (3, sum(CONV) // tp), (HEADS // tp, 16, 16)
        spec = MambaSpec(
            block_size,
            shapes=shapes[: 1 + has_ssm],
            dtypes=(torch.bfloat16, torch.float32)[: 1 + has_ssm],
            mamba_type=MambaAttentionBackendEnum["GDN_ATTN" if has_ssm else "SHORT_CONV"],
            page_size_padded=page_bytes,
        )
        layer = type("GatedDeltaNetAttention" if has_ssm else "ShortConv", (SimpleNamespace,), {})
        return spec, layer(**vars(attention(type("AscendGDNAttentionBackend", (), {}))))

    def hybrid(self, tp, make, **options):
        """Return padded blocks, of two kernel blocks each, in one allocation with the states."""
        spec, layer = make(tp, block_size=2 * KERNEL_BLOCK)
        spec = replace(spec, page_size_padded=spec.page_size_bytes + 1024)
        return [[(spec, layer)], [self.state(tp, spec.page_size_bytes, spec.block_size, **options)]]

    def allocate(self, config, groups, on="", layout="LBNHC"):
        self.config, self.on = config, set(on.split())
        config.cache_config.kv_cache_layout = layout
        config.quant_config = SimpleNamespace(
            get_kv_quant_split_factor=lambda _, dims: (96 / 64, 96 / 32),
            get_kv_quant_dtype=lambda *_: (torch.int8, torch.bfloat16),
        )
        self.layers = config.compilation_config.static_forward_context
        size = NUM_BLOCKS * max(2 * sum(s.page_size_bytes for s, _ in group) for group in groups)
        cache, by_backend = KVCacheConfig(NUM_BLOCKS, [], []), []
        for g, group in enumerate(groups):
            specs, offset = {}, 0
            for i, (spec, layer) in enumerate(group):
                names, page = [f"layers.{n}.attn.{g}.{i}" for n in range(2)], spec.page_size_bytes
                specs |= dict.fromkeys(names, spec)
                self.layers |= dict.fromkeys(names, layer)
                cache.kv_cache_tensors.append(
                    KVCacheTensor(size, names, NUM_BLOCKS * page, page, offset)
                )
                offset += 2 * NUM_BLOCKS * page
                by_backend.append(
                    SimpleNamespace(
                        backend=layer.get_attn_backend(),
                        layer_names=names,
                        kv_cache_spec=spec,
                        kv_cache_group_id=g,
                        kernel_block_size=None,
                    )
                )
            manager, params = managers.FullAttentionManager, {}
            if isinstance(spec, MambaSpec):
                manager, params = managers.MambaManager, {"enable_prefix_caching": True}
            policy = ManagerConfig(manager, manager.Params(**params))
            cache.kv_cache_groups.append(KVCacheGroup(specs, policy, spec.block_size))
        cache.hash_block_size = KERNEL_BLOCK
        return cache, self._views(cache, by_backend, {"reads another's": names[0]}, layout)

    def _views(self, cache, groups, shared, layout):
        real = self.real.module("vllm_ascend.worker.v2.attn_utils")
        kernel_blocks = [KERNEL_BLOCK] * len(cache.kv_cache_groups)
        if "unified" in self.on:
            size = cache.kv_cache_tensors[0].size
            backing = real._allocate_int8_cache_tensor(size, real.KV_CACHE_BUFFER_ALIGNMENT, "cpu")
            return real.create_kv_cache_runtime_views(
                cache, backing, groups, kernel_blocks, shared, KVCacheLayout[layout]
            )
        raw = real._allocate_kv_cache(cache, {}, "cpu")
        return real._reshape_kv_cache_v2(groups, raw, "auto", kernel_blocks, shared, cache)


@pytest.fixture(scope="module")
def allocator():
    return Allocator()


def one(make):
    return lambda a, tp: [[make(a, tp)]]


GQA, MLA = one(Allocator.gqa), one(Allocator.mla)
SCALES = {"dtype": torch.int8, "scale_dim": 1, "scale_dtype": torch.float16}
APART, SINGLE = "requires_contiguous_pa_kv_cache", "_uses_single_raw_mla_cache"
# Each form's groups, the allocator's options, and how many tensors its layers have.
SHARED_ACROSS_TP = {
    "K and V in one page": (GQA, {}, {2}),
    "K and V apart": (GQA, {"on": APART}, {2}),
    "head-major": (GQA, {"layout": "LBHNC"}, {2}),
    "unified and head-major": (GQA, {"on": "unified", "layout": "LBHNC"}, {2}),
    "narrower V": (one(lambda a, tp: a.gqa(tp, head_size_v=32)), {}, {2}),
    "MLA apart": (MLA, {}, {2}),
    "MLA in one page": (MLA, {"on": SINGLE}, {2}),
    "MLA without rope": (one(lambda a, tp: a.mla(tp, rope=0)), {"on": SINGLE}, {2}),
    "FlashMLA": (one(lambda a, tp: a.mla(tp, fused=True)), {"on": SINGLE}, {0}),
    "MLA in int8 and NZ": (
        one(lambda a, tp: a.mla(tp, head_size=96, dtype=torch.int8)),
        {"on": "enable_fa_quant"},
        {2},
    ),
    "an indexer": (lambda a, tp: [[a.mla(tp), a.indexer()]], {"on": "enable_sfa"}, {1, 2}),
    "packed C8, and an indexer with scales": (
        lambda a, tp: [[a.mla(tp, dtype=torch.int8, cache_sparse_sfa_c8=True), a.indexer(True)]],
        {"on": "enable_sfa"},
        {1, 2},
    ),
    "compressed, with scales": (
        lambda a, tp: [
            [a.compressed(tp, 4), a.compressed(tp, 4, **SCALES)],
            [a.compressed(tp, 128)],
        ],
        {"on": "unified"},
        {1, 2},
    ),
    "GDN over GQA": (lambda a, tp: a.hybrid(tp, a.gqa), {}, {2}),
    "GDN over MLA": (lambda a, tp: a.hybrid(tp, a.mla), {}, {2}),
}
KEPT_BY_EACH_RANK = {
    "C8, in NZ": (one(lambda a, tp: a.gqa(tp, dtype=torch.int8)), {}, {2}),
    "MXFP8, in NZ": (
        one(lambda a, tp: a.packed(tp, "attention_c8_mxfp", "mxfp_cache_spec")),
        {"on": "is_c8_mxfp_kv_quant"},
        {4},
    ),
    "int8 with scales, in NZ": (
        one(lambda a, tp: a.packed(tp, "attention_int8_gqa", "qfa_int8_cache_spec")),
        {"on": "is_qfa_int8_kv_quant"},
        {3},
    ),
    "MiniMax's int8": (one(Allocator.minimax), {}, {3}),
    "an indexer whose ranks share out the tokens": (
        one(lambda a, tp: a.indexer(shards=tp)),
        {},
        {1},
    ),
    "a convolution alone": (lambda a, tp: a.hybrid(tp, a.gqa, has_ssm=False), {}, {1, 2}),
}
FORMS = SHARED_ACROSS_TP | KEPT_BY_EACH_RANK


@pytest.mark.parametrize("name", FORMS)
def test_each_form_round_trips_and_is_shared_across_tp_sizes_only_where_that_is_safe(
    config, allocator, name
):
    groups, options, lengths = FORMS[name]

    def ranks(tp, text):
        def allocate(own, tp):
            return allocator.allocate(own, groups(allocator, tp), **options)

        return Ranks(config, allocate, tp, f"{name} {text}")

    with ranks(2, "own") as writer, ranks(2, "own") as reader:
        caches = reader.caches[0].values()
        assert {len(each) if isinstance(each, tuple) else 0 for each in caches} == lengths
        if name in KEPT_BY_EACH_RANK:
            layers = [each for group in reader.layouts[0].layers for each in group.values()]
            assert {layer.num_parts for layer in layers} == {2}
        assert round_trip(writer, reader)
    with ranks(1, "other") as writer, ranks(2, "other") as reader:
        assert bool(round_trip(writer, reader, CONV)) == (name in SHARED_ACROSS_TP)


@pytest.mark.parametrize("ours_first", [True, False])
def test_both_plugins_register_in_either_order(monkeypatch, ours_first):
    check_plugins(LATEST, ours_first, monkeypatch)
