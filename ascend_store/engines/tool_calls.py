"""Recognises an answer that calls a tool, from its token ids.

An engine's scheduler knows only that an answer has stopped. Tool calls are parsed later, from the
text, in the API server's process. But most models that are trained to call tools mark each call
with special tokens, and the scheduler can look for those. A model that writes its calls as plain
text is not recognised, and the eviction policy then goes by the answer's length alone.
"""

import logging
import re
from collections.abc import Sequence
from typing import Any

from ascend_store.protocol.answers import Answer, FinishReason

logger = logging.getLogger(__name__)

_MARKER = re.compile(
    r"""
    [<\[] .* (tool|function) .? call .* [>\]]   # <tool_call>, [TOOL_CALLS], <|tool_calls_begin|>
    | <\|call\|>                                # gpt-oss
    | <\|python_tag\|> | <\|eom_id\|>           # Llama 3
    | <\|START_ACTION\|> | <\|action_start\|>   # Command, InternLM
    | \uff5cDSML\uff5c                          # DeepSeek-V3.2
    """,
    re.IGNORECASE | re.VERBOSE,
)


class ToolCallDetector:
    """Reduces a finished request's output tokens to the `Answer` that its node is sent."""

    def __init__(self, tokenizer: Any) -> None:
        """Find the tokens that mark a tool call. `tokenizer` is None if the engine has none."""
        special_tokens = _special_tokens(tokenizer) if tokenizer is not None else {}
        self._markers = {id_ for text, id_ in special_tokens.items() if _MARKER.fullmatch(text)}

    def answer(self, output_ids: Sequence[int], finish_reason: FinishReason) -> Answer:
        """Describe an answer that the engine has ended for `finish_reason`. One that has stopped by
        itself counts as a tool call if it has a marker anywhere, since some models mark only the
        start of a call.
        """
        has_stopped = finish_reason is FinishReason.STOP
        if has_stopped and self._markers and not self._markers.isdisjoint(output_ids):
            finish_reason = FinishReason.TOOL_CALLS
        return Answer(len(output_ids), finish_reason.value)


def _special_tokens(tokenizer: Any) -> dict[str, int]:
    """Return the ids of the tokens that were added to the tokenizer's learned vocabulary.

    Hugging Face's tokenizers list most markers only as added, and Mistral's only as special.
    """
    try:
        special = zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
        return {str(text): id_ for text, id_ in (*special, *tokenizer.get_added_vocab().items())}
    except Exception as error:  # A model may bring its own tokenizer class, with any interface.
        logger.warning(
            "eviction cannot learn from tool calls, since the tokenizer does not list its special "
            "tokens: %r",
            error,
        )
        return {}
