"""Test which engines and requests must share pages, and which must never."""

import json
import shutil
import time

import pytest
import torch
from PIL import Image
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest

from ascend_store import UnsupportedError
from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.engines.vllm.identity.namespace_fields import code_fields, model_fields
from tests.support import models
from tests.support.models import tokens
from tests.support.vllm.engine import EngineError
from tests.support.vllm.media import LLAVA, check_that_a_uuid_names_no_page
from tests.support.vllm.stand_in import full


def with_image(color):
    text = [*tokens(140), models.IMAGE_TOKEN, *tokens(300, 1)]
    image = Image.new("RGB", (32, 32), color)
    return {"prompt_token_ids": text, "multi_modal_data": {"image": image}}


def test_engines_share_by_content_and_settings(start, node, model, tmp_path):
    copy = shutil.copytree(model("llama"), tmp_path / "elsewhere" / "renamed")
    other_rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    start("llama").ask(tokens(500))
    for cached, engine in [
        (384, start(str(copy), max_model_len=2048, served_model_name="other")),
        (0, start(model("llama", 1))),  # of the same name and shapes
        (0, start("llama", dtype="float16")),
        (0, start("llama", hf_overrides=other_rope)),
        (0, start("llama", settings={"cache_prefix": "team"})),
        (0, start("llama", load_format="dummy")),
    ]:
        assert engine.ask(tokens(500)).cached == cached
    assert "pages are private" in engine.log()
    assert len({engine["namespace"] for engine in node.status()["engines"]}) == 6


def test_the_content_of_an_encoders_fp8_scales_is_in_the_namespace(tmp_path):
    folder = models.save_llava(tmp_path / "llava")

    def fields(name=None, scale=None, loaded_after_ns=None):
        path = name and tmp_path / name
        if path:
            path.write_text(json.dumps({"layer": {"q": scale, "k": scale, "v": scale}}))
        options = {"mm_encoder_attn_dtype": "fp8", "mm_encoder_fp8_scale_path": path and str(path)}
        arguments = EngineArgs(folder, **LLAVA, **options)
        return code_fields(arguments.create_engine_config(), [], loaded_after_ns)

    dynamic, static = fields(), fields("a.json", 1.0)
    assert dynamic != static == fields("copy.json", 1.0) != fields("a.json", 2.0)
    with pytest.raises(UnreadableWeightsError, match="changed while the engine started"):
        fields("a.json", 3.0, loaded_after_ns=time.time_ns() - 10**9)


def test_another_of_vllms_own_model_classes_has_another_namespace(model):
    config = EngineArgs(model("llama"), skip_tokenizer_init=True).create_engine_config()
    usual = model_fields(config)
    other_class = "vllm.model_executor.models.granite:GraniteForCausalLM"
    config.model_config.model_class_overrides = {"LlamaForCausalLM": other_class}
    assert model_fields(config) != usual


def test_only_requests_with_the_same_salt_share_pages(start, node):
    writer, reader = start("llama"), start("llama")
    for salt in ({"cache_salt": "a"}, {"cache_salt": "b"}, {}):
        prompt = {"prompt_token_ids": tokens(300), **salt}
        assert writer.ask(prompt).cached == 0
        assert reader.ask(prompt) == writer.ask(prompt)


def test_only_prompts_with_the_same_embeddings_share_pages(stand_in, node):
    """This uses stand-in workers, since vLLM's CPU build accepts no embeddings."""
    writer, reader = stand_in([full()]), stand_in([full()])
    for embeds in torch.randn(2, 300, 128):
        assert writer.ask(tokens(300), prompt_embeds=embeds).cached == 0
        assert reader.ask(tokens(300), prompt_embeds=embeds).cached == 288


def test_only_adapters_with_the_same_content_share_pages(start, node, tmp_path):
    def reload(llm):
        llm.llm_engine.add_lora(LoRARequest("tuned", 1, lora.lora_path, load_inplace=True))
        assert llm.reset_prefix_cache()

    writer, reader, late = (start("llama", enable_lora=True, max_lora_rank=8) for _ in range(3))
    models.write_adapter(tmp_path / "adapter", 0)
    lora, prompt = LoRARequest("tuned", 1, str(tmp_path / "adapter")), tokens(500)
    base, cold = writer.ask(prompt), writer.ask(prompt, lora=lora)
    assert (cold.cached, cold.logprobs == base.logprobs) == (0, False)
    own_hit = writer.ask(prompt, lora=lora)
    assert reader.ask(prompt, lora=lora) == own_hit

    models.write_adapter(tmp_path / "adapter", 1)
    writer.ask(tokens(500, 1), lora=lora)  # it still computes with the old content
    assert late.ask(tokens(500, 1), lora=lora).cached == 0
    assert late.ask(prompt, lora=lora).cached == 0
    reader.call(reload)
    assert reader.ask(prompt, lora=lora) == late.ask(prompt, lora=lora) != own_hit


@pytest.mark.parametrize("how", ["in place", "removed"])
def test_an_adapter_swapped_under_a_request_poisons_nothing(start, node, tmp_path, how):
    models.write_adapter(tmp_path / "old", 0)
    models.write_adapter(tmp_path / "new", 1)
    old = LoRARequest("tuned", 1, str(tmp_path / "old"))

    def swap_in_mid_prefill(llm):
        engine, prompt = llm.llm_engine, {"prompt_token_ids": tokens(700)}
        engine.add_request(
            "r", prompt, SamplingParams(max_tokens=1, detokenize=False), lora_request=old
        )
        while not engine.engine_core.engine_core.scheduler.running:
            engine.step()
        if how == "removed":
            engine.remove_lora(1)
        engine.add_lora(
            LoRARequest("tuned", 1, str(tmp_path / "new"), load_inplace=how != "removed")
        )
        while engine.has_unfinished_requests():
            engine.step()

    options = {"enable_lora": True, "max_lora_rank": 8, "max_num_batched_tokens": 256}
    swapper, reader = start("llama", **options), start("llama", **options)
    swapper.call(swap_in_mid_prefill)
    assert reader.ask(tokens(700), lora=old).cached == 256


def test_media_are_not_saved_while_their_embeddings_may_be_old(start, node, tmp_path):
    def update(llm):
        def scale(model):
            for parameter in model.parameters():
                parameter.data *= 1.05

        llm.apply_model(scale)
        llm.update_weight_version("2")
        assert llm.reset_prefix_cache()

    folder = models.save_llava(tmp_path / "llava")
    first, second = (start(folder, **LLAVA) for _ in range(2))
    first.ask(with_image("red"))
    for engine in (first, second):
        engine.call(update)
    first.ask(with_image("red"))
    assert second.ask(with_image("red")).cached == 0

    first.call(lambda llm: llm.llm_engine.reset_encoder_cache())
    first.forget()
    first.ask(with_image("blue"))
    assert second.ask(with_image("blue")) == first.ask(with_image("blue"))


@pytest.mark.parametrize("hashed", [True, False])
def test_only_prompts_with_the_same_image_share_pages(start, node, tmp_path, hashed):
    folder = models.save_llava(tmp_path / "llava")
    options = dict(LLAVA)
    if not hashed:  # vLLM then calls every engine's first image by the same name
        options |= {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    writer, reader = start(folder, **options), start(folder, **options)
    red, blue = with_image("red"), with_image("blue")
    cold = writer.ask(red)
    other_image = reader.ask(blue)
    assert other_image.cached == 128
    assert other_image.logprobs != cold.logprobs
    again = reader.ask(red)
    assert again == writer.ask(red)
    assert again.cached == (384 if hashed else 128)
    if hashed:
        check_that_a_uuid_names_no_page(writer, node)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (
            lambda tensors: tensors | {"indexer": torch.zeros(1000, 4)},
            "indexer is in no KV cache group",
        ),
        (lambda tensors: tensors | {"0.a": tensors["0.a"][:, :8]}, "0.a has 64 bytes"),
        (lambda tensors: tensors | {"0.a": tensors["0.a"].T}, "0.a, of shape"),
        (lambda tensors: {"0.a": tensors["0.a"]}, "no tensor for 0.b"),
    ],
)
def test_a_cache_that_cannot_be_stored_whole_is_refused(stand_in, node, change, error):
    worker = stand_in([full()]).workers[0]
    with pytest.raises(UnsupportedError, match=error):
        worker.connector.register_kv_caches(change(worker.tensors))


def test_a_bad_setting_stops_the_engine_before_it_loads_the_weights(start):
    engine = start("llama", settings={"memory": "plenty"})
    with pytest.raises(
        EngineError, match=r"setting 'memory' is 'plenty': expected a size"
    ) as error:
        engine.ask(tokens(10))
    assert "create_engine_config" in str(error.value)
