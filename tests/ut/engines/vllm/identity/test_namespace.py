"""What goes into the namespace of a vLLM engine: its options and its weights."""

import time
from types import SimpleNamespace

import pytest

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.engines.fingerprint import sources
from ascend_store.engines.vllm.identity import namespace_fields as identity
from ascend_store.engines.vllm.identity.namespace_fields import engine_fields, model_fields
from ascend_store.engines.weight_name import WeightName
from tests.support.vllm import fake_configs as fake
from tests.support.vllm.fake_configs import vllm_release  # noqa: F401
from tests.support.weight_files import random_tensors, write_safetensors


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
