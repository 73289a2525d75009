"""Fuzz what is read from a disk or a backend: shards, directories, epochs and the rule file."""

import os
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import numpy as np
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from hypothesis import assume, example, given
from hypothesis import strategies as st

from ascend_store.core import shard_format
from ascend_store.core.backend import Result
from ascend_store.core.errors import StoreError
from ascend_store.core.pages import PageShape
from ascend_store.core.shard_format import HEADER_BYTES, ShardId
from ascend_store.protocol import wire
from ascend_store.rules import rule_file, store
from ascend_store.rules.model import MAX_EPOCH
from ascend_store.settings import Settings
from ascend_store.storage import layout_directory, page_io
from ascend_store.storage.disk import DiskBackend
from ascend_store.storage.disk.files import fan_out
from ascend_store.storage.disk.index import page_of
from ascend_store.v1 import admin_pb2 as pb
from tests.fuzz import model
from tests.fuzz.mutations import damaged, examples, mutated, plain
from tests.fuzz.node import Node
from tests.support.clients import payload
from tests.support.disks import MiB, scanned, shard_files
from tests.support.fakes.backend import InMemory

KEY, SHAPE = bytes(range(16)), PageShape((HEADER_BYTES + 64,) * 2, b"layout")
NAME = shard_format.name(KEY, 0, SHAPE.layout)
CHAIN = model.chain("a")


def sealed(identity, content):
    value = memoryview(bytearray(HEADER_BYTES) + content)
    shard_format.seal(value, identity, saved_at=1e9)
    return bytes(value)


SHARDS = [sealed(ShardId(KEY, i, 2, SHAPE.layout), payload(KEY, i, 64)) for i in (0, 1)]
_OTHERS = [ShardId(bytes(16), 0, 2, SHAPE.layout), ShardId(KEY, 0, 1, SHAPE.layout)]
_OTHERS += [ShardId(KEY, 1, 2, SHAPE.layout), ShardId(KEY, 0, 2, b"")]
values = damaged(SHARDS[0]) | st.sampled_from([sealed(each, bytes(64)) for each in _OTHERS])


def fetch(backend, value):
    page = np.zeros(SHAPE.size_bytes, np.uint8)
    (result,), _ = page_io.get(backend, KEY, SHAPE, [page.ctypes.data])
    assert (result == Result.OK) == (value == SHARDS[0])
    assert result != Result.OK or page.tobytes() == b"".join(SHARDS)
    assert (backend.exists([NAME]) == [Result.OK]) == (result == Result.OK)  # so it is stored anew


@examples(200)
@given(values)
def test_a_value_loads_only_if_no_bit_of_it_has_changed(value):
    backend = InMemory()
    backend.values = {NAME: value, shard_format.name(KEY, 1, SHAPE.layout): SHARDS[1]}
    fetch(backend, value)


_STRAYS = {
    "file": lambda path: path.write_bytes(b"x"),
    "folder": Path.mkdir,
    "link": lambda path: path.symlink_to(path.name),
    "pipe": os.mkfifo,
}
_names = damaged(NAME.encode()).map(lambda name: os.fsdecode(name.replace(b"\0", b"")[:200]))


@examples(30)
@example(SHARDS[0], {"stray-0": "folder", "other-0": "link"})
@given(values, st.dictionaries(_names, st.sampled_from(list(_STRAYS)), max_size=4))
def test_the_disk_tier_tolerates_a_damaged_file_and_stray_files(value, strays):
    files = {NAME: value, shard_format.name(KEY, 1, SHAPE.layout): SHARDS[1]}
    with tempfile.TemporaryDirectory() as folder:
        for name in {*files, *strays} - {"", ".", ".."}:
            parent = Path(folder, "v1", fan_out(name) if name.isascii() else "00")
            parent.mkdir(parents=True, exist_ok=True)
            if name in files:
                (parent / name).write_bytes(files[name])
            elif "/" not in name:
                _STRAYS[strays[name]](parent / name)
        with closing(DiskBackend(Path(folder), MiB)) as disk:
            listed = [name for name, _ in scanned(disk).scan("")]
            assert KEY in map(page_io.page_key, listed)
            owned = [name for name, path in shard_files(Path(folder)).items() if path.is_file()]
            assert set(listed) <= set(map(page_of, owned))
            fetch(disk, value)


def serve_a_request(node):
    client = node.connect()
    client.send(model.describe())
    answers = client.send(model.lookup(CHAIN))
    (found,) = [reply for reply in answers if isinstance(reply, wire.LookupResult)]
    for pages in model.pages(CHAIN):
        if client.save(pages, payload):
            client.load(pages, payload)
    assert not node.admin("GetStatus", pb.GetStatusRequest()).code
    return found


def _records(listing, number):
    record = plain((listing, number))
    return mutated(record).map(msgspec.msgpack.encode) | damaged(msgspec.msgpack.encode(record))


@examples(60)
@given(
    st.tuples(st.just(model.SCOPE.directory), _records(model.OTHER_SHARDS.layout_entry, 1 << 31))
    | st.tuples(
        st.just(layout_directory.epochs_key(model.NAMESPACE.id)),
        _records(*next(iter(layout_directory.epoch_entries(5).items()))),
    )
)
def test_a_malformed_record_with_a_good_checksum_is_no_outage(slot):
    key, text = slot
    record = (len(text).to_bytes(4, "little") + text).ljust(
        layout_directory.SLOT_BYTES - HEADER_BYTES
    )
    with Node() as node:
        identity = ShardId(key, 0, layout_directory.NUM_SLOTS, layout_directory.LAYOUT)
        node.backend.values[shard_format.name(key, 0, layout_directory.LAYOUT)] = sealed(
            identity, record
        )
        found = serve_a_request(node)
    assert found.error is None and 0 <= found.epoch < MAX_EPOCH


_ID = model.NAMESPACE.id
RULES = [
    store.invalidation("another", 7),
    pb.Rule(name="quota/default", quota={"tenant": "default", "max_bytes": MiB}),
    pb.Rule(name=f"max_age/{_ID}", max_age={"namespace": _ID, "age": {"seconds": 3600}}),
    pb.Rule(name="switch/engine", switch={"engine": "engine", "mode": pb.MODE_SAVE_ONLY}),
    pb.Rule(name="pin/a", pin={"id": "a"}, expire_time={"seconds": 1 << 32}),
    pb.Rule(name=f"profile/{_ID}", profile=msgspec.msgpack.encode(model.PROFILE)),
]
_BODY = pb.ListRulesResponse(rules=RULES).SerializeToString()
_FILE = rule_file._header(_BODY) + _BODY


def load_rules(content):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rules.v1").write_bytes(content)
        return rule_file.load(Settings(admin_dir=Path(folder)))


@examples(50)
@given(damaged(_FILE))
def test_a_rule_file_is_read_as_it_was_written_or_reported_as_damaged(content):
    try:
        assert load_rules(content) == RULES and content == _FILE
    except StoreError as error:
        assert "rules.v1 is damaged" in str(error) and content != _FILE


@st.composite
def _senseless_rules(draw):
    rule = draw(st.sampled_from(RULES))
    if rule.profile:
        return pb.Rule(
            name=rule.name, profile=msgspec.msgpack.encode(draw(mutated(plain(model.PROFILE))))
        )
    fields = MessageToDict(rule, always_print_fields_with_no_presence=True)
    with suppress(ParseError, TypeError):
        return ParseDict(draw(mutated(fields)), pb.Rule())
    return assume(False)


@examples(50)
@given(_senseless_rules())
def test_a_malformed_rule_does_not_stop_the_node(rule):
    body = pb.ListRulesResponse(rules=[rule]).SerializeToString()
    with Node(has_backend=False) as node:
        node.server.node.memory.rules.merge(load_rules(rule_file._header(body) + body))
        # Look up before an engine's own namespace info replaces the malformed rule.
        node.connect().send(model.lookup(CHAIN))
        serve_a_request(node)
