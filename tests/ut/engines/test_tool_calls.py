"""Test how an answer's tokens are reduced to its length and finish reason."""

from types import SimpleNamespace

import pytest

from ascend_store.engines.tool_calls import ToolCallDetector
from ascend_store.protocol.answers import FinishReason

TOKEN = 900


def detector(added=(), special=()):
    tokenizer = SimpleNamespace(
        all_special_tokens=list(special),
        all_special_ids=[TOKEN] * len(special),
        get_added_vocab=lambda: dict.fromkeys(added, TOKEN),
    )
    return ToolCallDetector(tokenizer)


@pytest.mark.parametrize(
    "marker",
    [
        "<tool_call>",
        "</tool_call>",
        "[TOOL_CALLS]",
        "<|tool_calls_section_begin|>",
        "<\uff5ctool\u2581calls\u2581begin\uff5c>",
        "<minimax:tool_call>",
        "<start_function_call>",
        "<|python_tag|>",
        "<|call|>",
    ],
)
def test_an_answer_that_stops_with_a_marker_anywhere_is_a_tool_call(marker):
    for each in (detector(added=[marker]), detector(special=[marker])):
        assert each.answer([TOKEN, *range(500)], FinishReason.STOP) == (501, "tool_calls")
        assert each.answer([1, 2], FinishReason.STOP) == (2, "stop")
        assert each.answer([TOKEN, 2], FinishReason.LENGTH) == (2, "length")


@pytest.mark.parametrize("text", ["<|im_end|>", "</think>", "<tool_response>", "[TOOL_RESULTS]"])
def test_other_special_tokens_mark_no_tool_call(text):
    assert detector(added=[text]).answer([TOKEN], FinishReason.STOP) == (1, "stop")


@pytest.mark.parametrize("tokenizer", [None, object()])
def test_the_length_is_reported_without_a_usable_tokenizer(tokenizer):
    assert ToolCallDetector(tokenizer).answer([TOKEN, 1], FinishReason.STOP) == (2, "stop")
