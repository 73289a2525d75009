"""Compare a node's hits, its estimates and its trace, on real conversations under vLLM."""

import json
import random

import pytest

from ascend_store.features.capacity.model_size import load
from tests.support.cli import Cli
from tests.support.models import tokens
from tests.support.nodes import eventually
from tests.support.traces.estimates import rates


def test_a_recorded_trace_gives_the_nodes_hit_rate(start, model, node, tmp_path):
    engine, cli, file = start("llama"), Cli(node.dir), tmp_path / "trace.jsonl"
    chance, system = random.Random(0), tokens(384)
    chats, num_tokens = [system + tokens(640, seed) for seed in (1, 2, 3)], 0
    with cli.recording(file):
        for turn in range(3):
            for chat in chats:  # all but the first have the system prompt in the engine
                chat += tokens(chance.randint(2, 5) * 128 + 8 - len(chat) % 128, chance.random())
                num_tokens += len(chat)
                chat += engine.ask(chat, max_tokens=130 if turn == 0 else 1).tokens
            engine.forget()
        requests = eventually(lambda: len(r := cli.json("requests")["requests"]) == 9 and r)
    status = node.status()
    hit = sum(request["hit_tokens"] for request in requests)
    asked = num_tokens - sum(request["local_tokens"] for request in requests)
    lines = list(map(json.loads, file.read_text().splitlines()))
    assert [len(line.get("output_ids", ())) for line in lines] == [1] * 3 + [0] * 6
    assert lines[0]["block_bytes"] == 64 + 128 * load(model("llama")).token_bytes
    (row,) = cli.json("simulate", file, "--memory", "64MiB", "--policy", "learned")
    assert hit / asked > 0.3
    assert [row["hit_ratio"], rates(status)[1]] == pytest.approx([hit / asked] * 2, abs=0.02)
