"""Test the parsing of trace files."""

import gzip
import json

import msgspec
import pytest

from ascend_store.core.errors import SettingsError
from ascend_store.features.capacity import trace_file
from ascend_store.features.capacity.recording import Recording
from ascend_store.features.capacity.simulation import Simulation, replay_request
from ascend_store.v1 import admin_pb2 as pb

FIRST = {"timestamp": 0, "input_length": 1100, "output_length": 9, "hash_ids": [0, 1, 2]}
SECOND = {"timestamp": 5, "input_length": 1024, "output_length": 1, "hash_ids": [0, 3]}
CLEAN = f"{json.dumps(FIRST)}\n{json.dumps(SECOND)}\n"


@pytest.fixture
def read(tmp_path):
    def read(data, *args):
        (path := tmp_path / "trace").write_bytes(data.encode() if isinstance(data, str) else data)
        return [
            (e.timestamp, e.input_length, list(e.hash_ids))
            for e in trace_file.read(str(path), *args)
        ]

    return read


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n\r\n  "),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("{", "\ufeff{"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("1100", "1100.0").replace("5,", '"5",'),
        CLEAN.replace("{", '{"user": "é", ').encode("latin-1"),
        "".join(reversed(CLEAN.splitlines(keepends=True))),
        gzip.compress(CLEAN.encode("utf-8-sig"), mtime=0),
        b"".join(gzip.compress(line, mtime=0) for line in CLEAN.encode().splitlines(True)),
    ],
)
def test_a_trace_is_parsed_the_same_in_any_encoding(read, data):
    assert read(data) == [(0, 1100, [0, 1, 2]), (5, 1024, [0, 3])]


def test_ids_may_be_hashes_of_any_length(read):
    ids = [2**64 - 1, 2**127, 2**64 - 1]
    ((*_, (first, second, third)),) = read(json.dumps(FIRST | {"hash_ids": ids}))
    assert first == third != second


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps(FIRST)[:40], "truncated"),
        (json.dumps(FIRST | {"hash_ids": [0, "a", 2]}), "hash_ids[1]"),
        (json.dumps(FIRST | {"hash_ids": [0, 1.5, 2]}), "hash_ids[1]"),
        (json.dumps(FIRST | {"input_length": -1}), "input_length"),
        (json.dumps(FIRST | {"timestamp": None}), "timestamp"),
        (json.dumps(FIRST | {"input_length": 40}), "give --block-tokens"),
        (json.dumps(FIRST | {"local_length": 2000}), "local_length"),
        ('{"timestamp": 1, "input_length": 3}', "missing required field `hash_ids`"),
        (json.dumps([FIRST]), "jq -c"),
        ("timestamp,input_length", "expected a JSON object"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("<!DOCTYPE html>", "raw file"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(read, line, cause):
    with pytest.raises(SettingsError, match="line 4: ") as caught:
        read(f"{CLEAN}\n{line}\n")
    assert cause in str(caught.value)


def test_an_empty_truncated_or_oversized_trace_is_refused(read, tmp_path, monkeypatch):
    for data, cause in (
        ("\n", "has no requests"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
        (gzip.compress(b" " * (trace_file.MAX_LINE_CHARS + 1)), "line 1: longer than the limit"),
    ):
        with pytest.raises(SettingsError, match=cause):
            read(data)
    with pytest.raises(SettingsError, match="Is a directory"):
        trace_file.read(str(tmp_path))
    monkeypatch.setattr(trace_file, "MAX_REQUESTS", 1)
    with pytest.raises(SettingsError, match="line 2: the limit is 1 requests"):
        read(CLEAN)


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({}, (9, "")),
        ({"output_length": "9", "finish_reason": "tool_calls"}, (9, "tool_calls")),
        ({"output_length": 9.0, "finish_reason": " Stop"}, (9, "stop")),
        ({"finish_reason": "tool_use"}, (9, "tool_calls")),
        ({"finish_reason": {"type": 3}}, (9, "")),
        *(({"output_length": unknown}, None) for unknown in (None, "", -1, [])),
        ({"block_bytes": 4096}, None),  # A recording of an engine that reports no answers.
        ({"block_bytes": 4096, "duration_ms": 0, "finish_reason": "abort"}, (9, "abort")),
    ],
)
def test_a_lines_answer_is_read_if_it_has_one(tmp_path, fields, answer):
    (path := tmp_path / "trace").write_text(json.dumps(FIRST | fields))
    assert trace_file.read(str(path))[0].answer == answer


def test_a_request_lasts_as_recorded_or_else_in_proportion_to_its_answer(tmp_path):
    lines = FIRST, SECOND | {"duration_ms": 7}
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    requests = [replay_request(entry, ms_per_token=20) for entry in trace_file.read(str(path))]
    assert [request.duration_ms for request in requests] == [180, 7]


def recorded(folder, *prompts):
    recording = Recording()
    for number, (num_tokens, blocks) in enumerate(prompts):
        step = pb.RequestStep(
            request=number, num_tokens=num_tokens, blocks=blocks, block_tokens=128, block_bytes=4096
        )
        step.arrive_time.FromSeconds(number)
        recording.add(step)
    lines = map(msgspec.json.encode, recording.take(everything=True))
    (path := folder / "trace").write_bytes(b"\n".join(lines))
    return trace_file.read(str(path))


def test_a_recording_is_parsed_though_a_prompts_last_block_had_no_hash_yet(tmp_path):
    (entry,) = recorded(tmp_path, (256, [7]))
    assert (entry.input_length, entry.hash_ids.tolist()) == (255, [0])


def test_a_recordings_ratio_counts_partial_blocks_as_the_node_does(tmp_path):
    simulation = Simulation(recorded(tmp_path, (200, [7]), (200, [7])))
    assert simulation.ceiling() == simulation.hit_ratio("lru", 1 << 20, lambda: None) == 128 / 400


def simulation_of(folder, *lines):
    """Return a simulation of a trace with these lines.

    Each line is a tuple of the timestamp, the block ids, and a block's tokens and bytes.
    """
    fields = "timestamp", "hash_ids", "block_tokens", "block_bytes"
    objects = [dict(zip(fields, line, strict=True)) for line in lines]
    for each in objects:
        each["input_length"] = len(each["hash_ids"]) * each["block_tokens"]
    (path := folder / "joined").write_text("\n".join(map(json.dumps, objects)))
    return Simulation(trace_file.read(str(path)))


@pytest.mark.parametrize("second", [(128, 4096), (128, 8192), (256, 8192)])
@pytest.mark.parametrize("policy", ["learned", "lru", "optimal"])
def test_joined_recordings_share_no_blocks_whatever_their_sizes(tmp_path, second, policy):
    lines = [(at, [0, 1, 2], *sizes) for sizes in ((128, 4096), second) for at in (0, 10)]
    simulation = simulation_of(tmp_path, *lines)
    assert simulation.num_recordings == 2
    assert simulation.ceiling() == simulation.hit_ratio(policy, 1 << 20, lambda: None) == 0.5


def test_one_recording_stays_one_in_any_order_of_its_lines(tmp_path):
    lines = [(at, [0, 1, 2], 128, 4096) for at in (20, 0, 0, 10)]
    assert simulation_of(tmp_path, *lines).ceiling() == 0.75


def test_two_layouts_in_one_recording_read_each_others_pages(tmp_path):
    lines = (0, [0], 128, 4096), (1, [0, 1], 128, 8192), (2, [0, 1, 2], 128, 4096)
    assert simulation_of(tmp_path, *lines).hit_ratio("lru", 1 << 20, lambda: None) == 0.5
