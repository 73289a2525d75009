"""Makes a tiny model with random weights give an answer of a chosen length and ending."""

from tests.support.models import TOOL_CALL_TOKEN

_FILLER_TOKEN, _END_TOKEN = 501, 502


def scripted(num_tokens, finish_reason):
    """Return the sampling parameters for an answer that vLLM really generates, and really ends.

    Its last token is a stop token, which for `tool_calls` is the tokenizer's `</tool_call>`.
    """
    from vllm import SamplingParams

    options = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    if finish_reason == "length":
        return SamplingParams(max_tokens=num_tokens, allowed_token_ids=[_FILLER_TOKEN], **options)
    last = TOOL_CALL_TOKEN if finish_reason == "tool_calls" else _END_TOKEN
    return SamplingParams(
        min_tokens=num_tokens - 1,  # Until then, vLLM forbids the stop token.
        max_tokens=num_tokens + 1,
        stop_token_ids=[last],
        allowed_token_ids=[_FILLER_TOKEN, last],
        logit_bias={last: 100},
        **options,
    )
