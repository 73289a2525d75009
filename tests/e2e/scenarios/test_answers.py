"""The node learns each answer's length and finish reason from a real engine."""

import json

from tests.e2e.scenarios.conftest import new_prompt
from tests.support.cli import Cli
from tests.support.vllm.answers import scripted

ANSWERS = [(5, "tool_calls"), (3, "stop"), (4, "length")]


def generate(llm, prompt, num_tokens, finish_reason):
    llm.generate([{"prompt_token_ids": prompt}], scripted(num_tokens, finish_reason))


def test_a_recording_has_each_answers_length_and_finish_reason(site, tmp_path):
    with Cli(site.node.dir).recording(file := tmp_path / "trace.jsonl"):
        for answer in ANSWERS:
            site.first.call(generate, new_prompt(200), *answer)
        site.first.ask(new_prompt(200))  # The node has the earlier answers before this lookup.
    lines = list(map(json.loads, file.read_text().splitlines()))[:-1]
    assert [(line["output_length"], line["finish_reason"]) for line in lines] == ANSWERS
    assert all(line["duration_ms"] > 0 for line in lines)
