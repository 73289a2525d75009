"""User input is parsed, or refused in one line. It never causes a traceback."""

import gzip
import json
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st

from ascend_store.admin.server import credentials
from ascend_store.cli import inputs
from ascend_store.core.errors import SettingsError
from ascend_store.engines.fingerprint import (
    UnreadableWeightsError,
    weight_files,
    weight_files_digest,
)
from ascend_store.features.capacity import model_size, trace_file
from ascend_store.features.capacity.simulation import POLICIES, Simulation
from ascend_store.features.hints.request_hints import KEY, RELEASE, RETAIN, HintParser
from ascend_store.protocol.hints import Hint
from ascend_store.settings import load_settings
from tests.fuzz.mutations import as_json, damaged, examples, mutated, tidily, written

SETTINGS = {"memory": "1.5 GiB", "disk": "~/kv", "disk_size": 1 << 30, "lookup_timeout": 0.5}
SETTINGS |= {"max_keep": "1h", "autostart": False, "admin": "[::1]:7400", "copy_threads": 4}
SETTINGS |= {"tenant": "a", "eviction": "lru", "cache_prefix": "team", "backend_memory": 0}
TOML = "".join(f"{name} = {json.dumps(value)}\n" for name, value in SETTINGS.items()).encode()


def assert_reaches_a_child(settings):
    given = msgspec.msgpack.decode(msgspec.msgpack.encode(settings.as_given()))
    assert load_settings(given, {}) == settings


@examples(200)
@given(mutated(SETTINGS).filter(lambda given: isinstance(given, dict)))
def test_any_key_or_variable_is_accepted_or_refused_in_one_line(given):
    with tidily():
        assert_reaches_a_child(load_settings(given, {}))
    with tidily():
        env = {f"ASCEND_STORE_{name.upper()}": str(value) for name, value in given.items()}
        assert_reaches_a_child(load_settings({}, env))


@examples(100)
@given(damaged(TOML))
def test_any_settings_file_is_accepted_or_refused_in_one_line(content):
    with written(content) as path, tidily():
        assert_reaches_a_child(load_settings({"config": path}, {}))


_SIZED = {"block_tokens": 128, "block_bytes": 8192, "checkpoint_bytes": 4096, "local_length": 128}
TRACES = [
    [{"timestamp": i, "input_length": 1100, "hash_ids": [0, 1, i + 2]} for i in range(3)],
    [
        {"timestamp": i, "input_length": 300, "hash_ids": [0, i + 1], "output_ids": [9 + i]}
        | _SIZED
        for i in range(3)
    ],
]


def _jsonl(lines):
    lines = lines if isinstance(lines, list) else [lines]
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


_traces = st.sampled_from(TRACES)


@examples(100)
@given(
    _traces.flatmap(mutated).map(_jsonl)
    | _traces.map(_jsonl).flatmap(damaged)
    | _traces.map(lambda lines: gzip.compress(_jsonl(lines), mtime=0)).flatmap(damaged),
    st.sampled_from(POLICIES),
)
def test_a_trace_that_is_read_can_be_simulated(content, policy):
    with written(content) as path, tidily():
        simulation = Simulation(trace_file.read(path))
        simulation.check(1 << 20)
        assert 0 <= simulation.hit_ratio(policy, 1 << 20, lambda: None) <= 1
        assert 0 <= simulation.ceiling() <= 1


_SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
_SIZES |= {"num_key_value_heads": 2, "sliding_window": 8, "max_position_embeddings": 64}
_CONFIGS = [
    {"model_type": "mistral"} | _SIZES,
    {"text_config": {"model_type": "gemma3_text", "sliding_window_pattern": 2} | _SIZES},
    {"model_type": "gpt_oss", "layer_types": ["sliding_attention", "full_attention"]} | _SIZES,
]


@examples(100)
@given(as_json(*_CONFIGS))
def test_any_model_config_is_sized_or_refused_in_one_line(content):
    with written(content) as path, tidily():
        sizes = model_size.load(path)
        assert min(sizes) >= 0 and any(sizes)


_TENSORS = {
    "__metadata__": {"format": "pt"},
    "embed": {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]},
    "layer": {"dtype": "U8", "shape": [64], "data_offsets": [64, 128]},
}
_INDEX = {"weight_map": dict.fromkeys(["embed", "layer"], "model.safetensors")}


@examples(100)
@example((b"{}", b'{"weight_map": []}'))
@example((b"{}", b'{"weight_map": {"a": 2}}'))
@given(
    st.tuples(as_json(_TENSORS), st.just(json.dumps(_INDEX).encode()))
    | st.tuples(st.just(json.dumps(_TENSORS).encode()), as_json(_INDEX))
)
def test_weight_files_have_a_fingerprint_or_are_reported_as_unreadable(contents):
    header, index = contents
    with tempfile.TemporaryDirectory() as folder, suppress(UnreadableWeightsError):
        weights = len(header).to_bytes(8, "little") + header + bytes(128)
        Path(folder, "model.safetensors").write_bytes(weights)
        Path(folder, "model.safetensors.index.json").write_bytes(index)
        assert len(weight_files_digest(weight_files(Path(folder)))) == 32


_CHAT = {"model": "m", "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}


@examples(100)
@given(as_json(_CHAT, {"tokens": [1, 22, 333]}, [1, 2], ["ab" * 16, "0x" + "cd" * 32]))
def test_any_prompt_file_is_parsed_or_refused_in_one_line(content):
    with written(content) as path:
        with tidily():
            assert all(0 <= token < 1 << 32 for token in inputs.tokens(f"@{path}"))
        with tidily():
            assert min(map(len, inputs.hashes(f"@{path}"))) >= 16
        with tidily():
            assert all(
                message["role"] is not None for message in inputs.chat(f"@{path}")["messages"]
            )


@examples(50)
@given(damaged(b"# who\nrouter: secret-0123456789\r\nsecret-abcdefghij\n"))
def test_a_token_file_is_parsed_or_refused_without_showing_a_token(content):
    with written(content) as path:
        try:
            tokens = credentials.parse_tokens(credentials.read_text(Path(path), "it"), "it")
        except SettingsError as error:
            assert "secret" not in str(error)
        else:
            assert all(each.isascii() and each.split() == [each] for each in tokens)


_ACTIONS = [
    [KEY, "1", {"keep": "10m", "last_turn": False, "store": True}],
    [RETAIN, "1.0", {"lease_id": "a", "ttl_s": 1.5}],
    [RELEASE, "1", {"lease_id": "b"}],
]


@examples(150)
@given(
    st.tuples(*(st.tuples(st.just(k), st.just(v) | mutated(v), mutated(p)) for k, v, p in _ACTIONS))
)
def test_any_hint_can_be_sent_to_the_node(actions):
    hint = HintParser(Counter()).read(actions) or Hint()
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(hint), type=Hint) == hint
    assert all(0 < seconds <= 365 * 86400 for _, seconds in hint.keeps)
