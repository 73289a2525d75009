"""Tiny models with random weights, over 512 token ids."""

import json
import random

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM

IMAGE_TOKEN, TOOL_CALL_TOKEN = 511, 510
_BASE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,  # with smaller weights the output hardly depends on the cache
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
CONFIGS = {
    "llama": {"model_type": "llama", "head_dim": 32},
    "gemma3": {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "sliding_window": 256,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
    },
    "gemma4": {
        "model_type": "gemma4_text",
        "layer_types": [
            "full_attention",
            "sliding_attention",
            "sliding_attention",
            "full_attention",
        ],
        "sliding_window": 256,
        "head_dim": 32,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
    },
    "qwen3next": {
        "model_type": "qwen3_next",
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "shared_expert_intermediate_size": 64,
        **_EXPERTS,
    },
    # A dense Qwen3.5. Its linear attention has the released models' head size and state dtype,
    # by which vllm-ascend chooses its kernels.
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mamba_ssm_dtype": "float32",
    },
    "granite": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba"] * 3 + ["attention"],
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_n_groups": 1,
        "mamba_chunk_size": 64,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 256,
        "position_embedding_type": "rope",
    },
    "deepseek": {
        "model_type": "deepseek_v2",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        **_EXPERTS,
    },
}
WIDE = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8}
WIDE |= {"head_dim": 128, "hidden_size": 64, "intermediate_size": 64}
"""Changes that give the Llama the KV cache of Llama-3.1-8B, and little arithmetic."""


def build(name, seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**_BASE | CONFIGS[name] | changes)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        # By default a state fades within a few tokens, and losing it would not show.
        for key, weight in model.named_parameters():
            if key.endswith("A_log"):
                weight.fill_(-5.0)
            elif key.endswith("dt_bias"):
                weight.zero_()
            elif key.endswith("conv1d.weight"):
                weight.normal_(0, 0.5)
    return model


def _tokenizer():
    names = {IMAGE_TOKEN: "<image>", TOOL_CALL_TOKEN: "</tool_call>"}
    words = {names.get(i, f"w{i}"): i for i in range(512)}
    tokenizer = Tokenizer(WordLevel(words, "w0"))
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.add_tokens(["</tool_call>"])  # As in Qwen's tokenizer, it is added but not special.
    return transformers.TokenizersBackend(tokenizer_object=tokenizer)


def save(folder, name, seed=0, **changes):
    build(name, seed, **changes).to(torch.bfloat16).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return str(folder)


def save_llava(folder):
    """Save the tiny Llama with a small vision tower. An image takes 16 tokens."""
    torch.manual_seed(0)
    vision = {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8}
    vision |= {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=vision | {"num_hidden_layers": 2},
        text_config=_BASE | CONFIGS["llama"] | {"architectures": ["LlamaForCausalLM"]},
        image_token_index=IMAGE_TOKEN,
        image_seq_length=16,
    )
    transformers.LlavaForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        _tokenizer(),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    return str(folder)


def write_adapter(folder, seed):
    torch.manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{side}.weight": torch.randn(
            shape
        )
        / 4
        for layer in range(4)
        for side, shape in (("A", (8, 128)), ("B", (64, 8)))
    }
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def tokens(count, seed=0):
    return random.Random(seed).choices(range(10, 500), k=count)
