"""The child process of `ascend-store demo`. It reports its progress as JSON lines on stdout.

Its arguments are a phase, an engine (`vllm` or `transformers`) and a model. The `read` phase
prefills a long text and saves its KV. The `ask` phase, in a new process, asks a question about that
text twice: with the pool, and without it.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

from ascend_store.core.errors import StoreError

QUESTION = "Which method is called when an instance is about to be destroyed?"
_TEXT_TOKENS = 2000
_ANSWER_TOKENS = 32

Generate = Callable[[list[int], bool], tuple[float, int, list[int]]]
"""A function that runs one request, given the prompt's tokens and whether to use the pool.

It returns the TTFT in seconds, the number of reused tokens, and the answer's tokens.
"""


def _load_transformers(name: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    from ascend_store.engines.transformers import PromptCache

    # Use float32: in bf16, a different summation order can change a token, even without a pool.
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    pool = PromptCache(model)

    def generate(prompt: list[int], use_pool: bool) -> tuple[float, int, list[int]]:
        started, options = time.perf_counter(), {"do_sample": False, "use_cache": True}
        cache = pool.restore(prompt) if use_pool else DynamicCache()
        reused = cache.get_seq_length()
        tokens = model.generate(torch.tensor([prompt]), cache=cache, max_new_tokens=1, **options)
        seconds = time.perf_counter() - started
        tokens = model.generate(tokens, cache=cache, max_new_tokens=_ANSWER_TOKENS - 1, **options)
        if use_pool:
            pool.save(tokens, cache)
        return seconds, reused, tokens[0, len(prompt) :].tolist()

    return generate


def _load_vllm(name: str) -> Generate:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    for variable, value in {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCHDYNAMO_DISABLE": "1",
    }.items():
        os.environ.setdefault(variable, value)
    from vllm import LLM, SamplingParams
    from vllm.config import KVTransferConfig
    from vllm.platforms import current_platform

    cpu_options = {
        "dtype": "float32",
        "kv_cache_memory_bytes": 2 << 30,
        "gpu_memory_utilization": 0.1,
    }
    engine = LLM(
        name,
        kv_transfer_config=KVTransferConfig(kv_connector="AscendPoolConnector", kv_role="kv_both"),
        max_model_len=2 * _TEXT_TOKENS,
        max_num_seqs=1,
        enforce_eager=True,
        **(cpu_options if current_platform.is_cpu() else {}),
    ).llm_engine

    def generate(prompt: list[int], use_pool: bool) -> tuple[float, int, list[int]]:
        started, seconds = time.perf_counter(), 0.0
        # A unique salt makes the request miss both vLLM's prefix cache and the pool.
        request = {"prompt_token_ids": prompt} | ({} if use_pool else {"cache_salt": str(started)})
        engine.add_request(
            str(started), request, SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS)
        )
        while engine.has_unfinished_requests():
            for output in engine.step():
                seconds = seconds or time.perf_counter() - started
                result = seconds, output.num_cached_tokens, list(output.outputs[0].token_ids)
        return result

    return generate


def _demo(phase: str, engine: str, model: str, emit: Callable[..., None]) -> None:
    emit(progress="Loading the model")
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise StoreError(f"cannot load {model}: {str(error).splitlines()[0]}") from None
    generate = {"vllm": _load_vllm, "transformers": _load_transformers}[engine](model)
    chapter = tokenizer.encode(topics["customization"], add_special_tokens=False)
    text = tokenizer.decode(chapter[:_TEXT_TOKENS]).rpartition("\n\n")[0]

    def prompt(request: str) -> list[int]:
        content = f"{text}\n\n{request}"
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": content}]
            content = tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True
            )
        return list(tokenizer.encode(content, add_special_tokens=not tokenizer.chat_template))

    if phase == "read":
        tokens = prompt("Sum this up in one sentence.")
        emit(progress=f"Computing {len(tokens):,} tokens")
        generate(tokens, True)
        return
    tokens, results = prompt(QUESTION), {}
    generate(tokens[-24:], False)  # an engine's first request is slow, whatever it is
    for name, progress in (
        ("pooled", "Answering from the pool"),
        ("cold", "Answering again, cold"),
    ):
        emit(progress=progress)
        seconds, reused, answer = generate(tokens, name == "pooled")
        answer_text = tokenizer.decode(answer, skip_special_tokens=True)
        results[name] = {"seconds": seconds, "reused": reused, "answer": answer_text}
    emit(question=QUESTION, num_tokens=len(tokens), **results)


def main() -> None:
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines log to standard output

    def emit(**event: object) -> None:
        print(json.dumps(event), file=events, flush=True)

    try:
        _demo(sys.argv[1], sys.argv[2], sys.argv[3], emit)
    except StoreError as error:
        emit(error=str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
