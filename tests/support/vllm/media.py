"""Requests with images that clients name themselves, for every release of vLLM."""

from PIL import Image
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import WhitespaceSplit

from tests.support import models
from tests.support.models import tokens

LLAVA = {"skip_tokenizer_init": False, "model_impl": "transformers"}  # vLLM's needs torchvision
LLAVA |= {"limit_mm_per_prompt": {"image": 2}, "skip_mm_profiling": True}


def save_llava_that_reads_text(folder):
    """Save a LLaVA whose tokens survive a round trip through text, which vLLM 0.23 makes."""
    models.save_llava(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def with_images(seed, *items):
    """Return a prompt with images at tokens 140 and 296. Each item is (colour, uuid or None)."""
    text = tokens(140, seed)
    for index in range(len(items)):
        text += [models.IMAGE_TOKEN, *tokens(140, seed + index + 1)]
    prompt = {"prompt_token_ids": text}
    prompt["multi_modal_data"] = {"image": [Image.new("RGB", (32, 32), c) for c, _ in items]}
    if any(uuid for _, uuid in items):
        prompt["multi_modal_uuids"] = {"image": [uuid for _, uuid in items]}
    return prompt


def hash_of(llm, prompt):
    """Return the first image's hash, and leave no trace of it in vLLM's caches."""
    (rendered,) = llm.renderer.render_cmpl([prompt])
    llm.reset_mm_cache()
    return rendered["mm_hashes"]["image"][0]


def check_that_a_uuid_names_no_page(engine, node):
    """Check that a client's uuid cannot name a page. The engine needs blocks of 128 tokens."""

    def from_the_pool(prompt):
        engine.forget()
        return engine.ask(prompt, max_tokens=1).cached

    honest = with_images(10, ("green", None), ("white", None))
    assert [from_the_pool(honest) for _ in range(2)] == [0, 384]
    # The text and the item before a uuid are shared, whether read or written.
    assert from_the_pool(with_images(10, ("green", None), ("black", "1"))) == 256
    named = with_images(20, ("green", None), ("black", "1"))
    assert [from_the_pool(named) for _ in range(2)] == [0, 256]
    with_options = with_images(30, ("black", "2")) | {"mm_processor_kwargs": {"do_resize": True}}
    assert [from_the_pool(with_options) for _ in range(2)] == [0, 128]
    assert node.count("tokens_missed.media_uuid")

    # A client sends another image under the hash of the victim's. Whichever of vLLM's caches
    # keeps it, no page may come to hold it under the victim's keys.
    victim = with_images(40, ("orange", None))
    stolen = engine.call(hash_of, victim)
    forged = with_images(40, ("purple", stolen))
    forged_answer = engine.ask(forged, max_tokens=1)
    assert from_the_pool(forged) == 128
    engine.ask(victim, max_tokens=1)
    engine.forget()
    engine.call(lambda llm: (llm.reset_mm_cache(), llm.llm_engine.reset_encoder_cache()))
    assert engine.ask(victim, max_tokens=1).logprobs != forged_answer.logprobs
