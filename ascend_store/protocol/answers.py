"""What an engine tells its node about a finished request: the answer's length and how it ended.

Both predict when the conversation's next turn will come. The node is sent none of the tokens.
"""

from typing import NamedTuple

from ascend_store.compat import StrEnum
from ascend_store.core.lookup import Count, Name


class FinishReason(StrEnum):
    """How an answer ended. The values are those of `finish_reason` in vLLM's OpenAI API."""

    STOP = "stop"
    TOOL_CALLS = "tool_calls"
    LENGTH = "length"
    ABORT = "abort"


class Answer(NamedTuple):
    """The length in tokens of a request's answer, and how the answer ended."""

    num_tokens: Count
    finish_reason: Name = ""
    """A `FinishReason`, or "" if it is unknown. Any other text, such as a reason that a later
    release has added, also counts as unknown.
    """
