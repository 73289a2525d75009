import threading
import time
from types import SimpleNamespace

import pytest

from ascend_store import Group, Kind, UnsupportedError
from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.engines.fingerprint import sources
from ascend_store.engines.vllm.config_checks import check_launcher
from ascend_store.engines.vllm.identity import lora as adapters_module
from ascend_store.engines.vllm.identity import namespace_fields as identity
from ascend_store.engines.vllm.identity.lora import LoraFingerprints
from ascend_store.engines.vllm.identity.namespace_fields import engine_fields, model_fields
from ascend_store.engines.vllm.kv_layout.groups import stored_groups, why_no_hits
from ascend_store.engines.weight_name import WeightName
from tests.support.nodes import eventually
from tests.support.vllm import fake_configs as fake
from tests.support.vllm.fake_configs import vllm_release  # noqa: F401
from tests.support.weight_files import random_tensors, write_safetensors

FULL = fake.KVCacheGroup("FullAttentionManager")


def test_groups_are_translated_and_a_ring_buffer_is_left_out():
    ring = fake.KVCacheGroup("CircularBufferManager", prefix_cacheable=False)
    window = fake.KVCacheGroup("SlidingWindowManager", sliding_window_reach=127, dcp_sharded=False)
    config = fake.VllmConfig(parallel_config=fake.ParallelConfig(decode_context_parallel_size=2))
    spec, group_ids = stored_groups(config, fake.KVCacheConfig([FULL, ring, window]))
    assert (spec.groups, group_ids) == ((Group(Kind.FULL, 32), Group(Kind.WINDOW, 16, 128)), (0, 2))


def test_what_the_pool_cannot_store_is_refused_by_name():
    cache = fake.KVCacheConfig([FULL, fake.KVCacheGroup("QuantumManager")])
    with pytest.raises(UnsupportedError, match=r"QuantumManager \(layers.0.attn\)"):
        stored_groups(fake.VllmConfig(), cache)
    parallel = fake.ParallelConfig(world_size=2, distributed_executor_backend="external_launcher")
    with pytest.raises(UnsupportedError, match="external_launcher"):
        check_launcher(fake.VllmConfig(parallel_config=parallel))


def test_models_that_cannot_hit_are_recognised_with_a_reason():
    uncached = fake.VllmConfig(cache_config=fake.CacheConfig(enable_prefix_caching=False))
    non_causal = fake.VllmConfig(fake.ModelConfig(architecture="HrmTextForCausalLM"))
    assert not why_no_hits(uncached, fake.KVCacheConfig([FULL]))
    assert "no KV cache" in why_no_hits(uncached, fake.KVCacheConfig([]))
    assert "Mamba" in why_no_hits(uncached, fake.KVCacheConfig([fake.KVCacheGroup("MambaManager")]))
    assert "tokens after" in why_no_hits(non_causal, fake.KVCacheConfig([FULL]))
    bidirectional = fake.VllmConfig(fake.ModelConfig(hf_config=fake.HfConfig(is_causal=False)))
    assert "tokens after" in why_no_hits(bidirectional, fake.KVCacheConfig([FULL]))


def fields(hf=None, cache_dtype="auto", layer=None, **model):
    model_config = fake.ModelConfig(hf_config=fake.HfConfig(hf or {}), **model)
    config = fake.VllmConfig(model_config, fake.CacheConfig(cache_dtype))
    layers = {"layers.0.attn": layer or {"backend": "Flash"}}
    return repr(engine_fields(config, layers) | model_fields(config))


def test_whatever_changes_the_kv_changes_the_namespace():
    longrope = {"rope_parameters": {"rope_type": "longrope"}}
    variants = [
        fields(),
        fields(cache_dtype="fp8_e4m3"),
        fields(cache_dtype="fp8_e5m2"),
        fields(dtype="torch.float16"),
        fields(quantization="fp8"),
        fields(layer={"backend": "Triton"}),
        fields({"rope_parameters": {"rope_theta": 5}}),
        fields({"text_config": {"a_key_from_next_year": 1}}),
        fields(longrope),
        fields(longrope, max_model_len=8192),
    ]
    assert len(set(variants)) == len(variants)


def test_names_and_limits_do_not_change_the_namespace():
    named = {"_name_or_path": "/b", "text_config": {"transformers_version": "9"}}
    assert fields(named, model="/b", max_model_len=99) == fields({"text_config": {}})


def loaded_weights_digest(config):
    return identity.loaded_weights_digest(config, identity.started_ns(config))


@pytest.mark.parametrize("swap", ["the link", "the folder", "the file", "nothing"])
def test_weight_files_swapped_during_start_up_have_no_fingerprint(tmp_path, swap):
    for seed, name in enumerate(("old", "new")):
        write_safetensors(tmp_path / name / "model.safetensors", random_tensors(seed))
    (link := tmp_path / "current").symlink_to("old")
    config = fake.VllmConfig(fake.ModelConfig(str(link)), instance_id=f"{time.time_ns()}_dp0")
    time.sleep(0.02)  # files are stamped by a coarser clock
    (tmp_path / "old" / "train.log").touch()
    if swap == "nothing":
        assert loaded_weights_digest(config)
        return
    if swap == "the link":
        link.unlink()
        link.symlink_to("new")
    elif swap == "the folder":
        (tmp_path / "old").rename(tmp_path / "older")
        (tmp_path / "new").rename(tmp_path / "old")
    else:
        (tmp_path / "new" / "model.safetensors").replace(link / "model.safetensors")
    with pytest.raises(UnreadableWeightsError, match="changed while the engine started"):
        loaded_weights_digest(config)


def test_a_drafter_from_the_same_repository_does_not_hide_the_target(tmp_path, monkeypatch):
    for seed, revision in enumerate(("v1", "v2", "draft")):
        write_safetensors(tmp_path / revision / "model.safetensors", random_tensors(seed))
    monkeypatch.setattr(sources, "local_folder", lambda name, revision, _: tmp_path / revision)
    drafter = fake.SpeculativeConfig(fake.ModelConfig("org/model", revision="draft"))
    first, second = (
        loaded_weights_digest(
            fake.VllmConfig(
                fake.ModelConfig("org/model", revision=revision), speculative_config=drafter
            )
        )
        for revision in ("v1", "v2")
    )
    assert first != second


@pytest.mark.parametrize("place", ["another folder", "subfolder", "pattern", "own pattern"])
def test_the_fingerprint_covers_weights_that_a_model_loads_from_elsewhere(tmp_path, place):
    main, other = tmp_path / "main", tmp_path / ("other" if place == "another folder" else "main/x")
    write_safetensors(main / "model.safetensors", random_tensors(0))
    source = SimpleNamespace(
        model_or_path=other if place == "another folder" else main,
        revision=None,
        subfolder="x" if place == "subfolder" else None,
        allow_patterns_overrides=["x/*.safetensors"] if "pattern" in place else None,
    )
    model = source if place == "own pattern" else SimpleNamespace(secondary_weights=[source])
    config, ids = fake.VllmConfig(fake.ModelConfig(str(main))), []
    for seed in (1, 2, 1):
        write_safetensors(other / "model.safetensors", random_tensors(seed))
        ids.append(identity.loaded_weights_digest(config, None, model))
    assert ids[0] == ids[2] != ids[1]


def test_dummy_weights_have_no_fingerprint():
    with pytest.raises(UnreadableWeightsError, match="'dummy'"):
        loaded_weights_digest(fake.VllmConfig(load_config=fake.LoadConfig("dummy")))


def test_a_weight_name_is_valid_only_while_the_live_digest_is_unchanged():
    weights = WeightName("checkpoint")
    assert not weights.check("a") and weights.name == "checkpoint"
    assert weights.check("b") and weights.is_private
    private = weights.name
    assert not weights.check("b") and weights.name == private
    assert weights.check("a") and weights.name == "checkpoint"

    weights.replace()
    weights.check("a")
    assert weights.is_private and weights.name != private
    other = WeightName(None)
    for each in (weights, other):
        each.set_version("7")
        each.check("c")
    assert weights.name == other.name and not weights.is_private


def write_adapter(folder, seed, config="{}"):
    write_safetensors(folder / "adapter_model.safetensors", random_tensors(seed, size=1000 + seed))
    (folder / "adapter_config.json").write_text(config)
    return str(folder)


def content(adapters, lora):
    """Return the adapter's fingerprint for a new request, once its files have been checked."""
    arrival, answers = time.monotonic(), []

    def is_answered():
        answers.append(adapters.content(lora, arrival))
        return adapters.pending_since(lora, arrival) is None

    eventually(is_answered)
    return answers[-1]


def test_a_lora_adapter_is_identified_by_its_content(tmp_path):
    adapters = LoraFingerprints(None, on_change=pytest.fail)
    paths = [
        write_adapter(tmp_path / "a", 0),
        write_adapter(tmp_path / "b", 0),
        write_adapter(tmp_path / "c", 1),
    ]
    paths.append(write_adapter(tmp_path / "d", 0, '{"lora_alpha": 2}'))
    a, b, c, d = (content(adapters, fake.LoRARequest("n", i, path)) for i, path in enumerate(paths))
    assert a == b and len({a, c, d, None}) == 4


def test_a_lora_adapter_rewritten_on_disk_is_untrusted_until_it_is_reloaded(tmp_path):
    changes = []
    adapters = LoraFingerprints(None, on_change=changes.append)
    lora = fake.LoRARequest("n", 1, write_adapter(tmp_path, 0))
    before = content(adapters, lora)
    write_adapter(tmp_path, 1)
    assert content(adapters, lora) is None and changes
    adapters.forget(1)
    assert content(adapters, lora) not in (None, before)


def test_a_lora_id_reused_for_another_adapter_is_untrusted(tmp_path):
    adapters = LoraFingerprints(None, on_change=lambda lora: None)
    assert content(adapters, fake.LoRARequest("a", 1, write_adapter(tmp_path / "a", 0)))
    assert content(adapters, fake.LoRARequest("b", 1, write_adapter(tmp_path / "b", 1))) is None


def test_the_fingerprint_covers_every_byte_of_a_lora_adapter(tmp_path):
    adapters, contents = LoraFingerprints(None, on_change=pytest.fail), set()
    for number, middle in enumerate((b"0", b"1")):
        folder = tmp_path / str(number)
        write_adapter(folder, 0)
        tensors = {f"lora.{i}": b"" for i in range(6000)}
        tensors["lora.A"] = bytes(300_000) + middle + bytes(700_000)
        write_safetensors(folder / "adapter_model.safetensors", tensors)
        contents.add(content(adapters, fake.LoRARequest("n", number, str(folder))))
    assert len(contents - {None}) == 2


def test_a_hung_mount_blocks_one_thread_and_never_the_caller(tmp_path, monkeypatch):
    mount_answers, callers, find = threading.Event(), [], adapters_module.local_folder

    def hang(name):
        callers.append(threading.current_thread())
        assert mount_answers.wait(60)
        return find(name)

    monkeypatch.setattr(adapters_module, "local_folder", hang)
    adapters = LoraFingerprints(None, on_change=pytest.fail)
    lora = fake.LoRARequest("n", 1, write_adapter(tmp_path, 0))
    for _ in range(100):
        assert adapters.content(lora, arrival := time.monotonic()) is None
        assert adapters.pending_since(lora, arrival) is not None
    eventually(lambda: callers)
    assert len(callers) == 1 and callers[0] is not threading.current_thread()
    mount_answers.set()
    assert content(adapters, lora)


def test_a_lora_adapter_rewritten_between_its_load_and_its_hash_has_no_fingerprint(tmp_path):
    adapters = LoraFingerprints(None, on_change=pytest.fail)
    lora, before_load_ns = fake.LoRARequest("n", 1, write_adapter(tmp_path, 0)), time.time_ns()
    time.sleep(0.02)  # files are stamped by a coarser clock
    write_adapter(tmp_path, 1)
    adapters.loaded(lora, before_load_ns)
    assert content(adapters, lora) is None
