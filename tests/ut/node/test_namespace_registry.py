import asyncio

import pytest

from ascend_store.admin.messages import RpcError
from ascend_store.admin.rpcs.prompts import find_namespaces, resolve
from ascend_store.core.namespace import NamespaceInfo
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.node.namespace_registry import NamespaceRegistry
from ascend_store.protocol import wire
from ascend_store.rules.store import RuleStore
from ascend_store.v1 import admin_pb2 as pb
from tests.support.fakes.dense_layout import LAYOUT_ENTRY, SPEC


class Node:
    def __init__(self):
        self.now, self.attached, self.changes = 1e9, [], []
        self.rules = RuleStore(lambda: self.now)
        self.rules.listeners.append(self.changes.append)
        self.profiles = NamespaceRegistry(self.rules, lambda: self.attached)

    def attach(self, number=1, model="m", **changes):
        profile = NamespaceInfo(
            f"{number:032x}", "default", bytes(16), SPEC, LAYOUT_ENTRY, models=(model,)
        )
        said = wire.EngineInfo(model=model, role="", namespace=profile.id, fields={})
        said.namespace_info = profile._replace(**changes)
        self.profiles.register(said)
        self.attached.append(said)

    def wait(self, seconds):
        self.now += seconds
        self.profiles.tick()

    def resolve(self, **fields):
        return asyncio.run(resolve(pb.Prompt(**fields), self.rules, None))


def test_namespace_info_collects_model_names_is_renewed_while_in_use_and_expires():
    node = Node()
    for model in "aba":
        node.attach(model=model)
    node.wait(599)
    assert [each.models for each in node.rules.namespaces.values()] == [("a", "b")]
    assert len(node.changes) == 2
    node.wait(20)
    assert len(node.changes) == 3
    node.attached.clear()
    node.wait(29 * 86400)
    assert node.rules.namespaces
    node.wait(86400)
    assert not node.rules.namespaces


def test_namespace_info_from_another_release_is_forwarded_unparsed():
    node = Node()
    rule = pb.Rule(name="profile/later", profile=b"\x91\x01")
    node.rules.merge([rule])
    assert (node.changes, node.rules.namespaces) == ([rule], {})


def test_too_many_model_names_do_not_cause_endless_rule_updates():
    node = Node()
    for model in range(100):
        node.attach(model=str(model))
    node.wait(60)
    assert len(node.changes) == 100
    assert len(find_namespaces(node.rules, "99")[0].models) == 64


@pytest.mark.parametrize(
    "change",
    [
        {"id": "another"},
        {"directory": b""},
        {"layout_entry": LAYOUT_ENTRY._replace(layout=b"noise")},
        {"layout_entry": LAYOUT_ENTRY._replace(num_shards=(1 << 40, 0))},
        {"spec": CacheSpec((Group(Kind.STATE, 32),), 16)},
        {"spec": CacheSpec(SPEC.groups, 16, -1)},
        {"fields": (("long", "x" * (1 << 20)),)},
    ],
)
def test_malformed_namespace_info_is_refused(change):
    node = Node()
    with pytest.raises(wire.ProtocolError):
        node.attach(**change)
    assert not node.changes


def test_a_model_name_resolves_to_its_few_most_recently_used_namespaces():
    node, hashes = Node(), [bytes([i]) * 32 for i in range(5)]
    node.attach(1)
    node.now += 7200
    node.attach(2)
    (hashed,) = node.resolve(model="m", block_hashes=hashes)
    assert (int(hashed.namespace_info.id, 16), hashed.num_tokens) == (2, 81)
    assert hashed.hashes == b"\1" * 16 + b"\3" * 16
    for number in range(3, 20):
        node.now += 1
        node.attach(number)
    ids = [int(each.namespace_info.id, 16) for each in node.resolve(block_hashes=hashes)]
    assert ids == list(range(19, 11, -1))
    assert len(find_namespaces(node.rules, "m")) == 19
    with pytest.raises(RpcError, match="could be any of"):
        node.resolve(namespace="000", block_hashes=hashes)
    with pytest.raises(RpcError, match="give a request id or block hashes"):
        node.resolve(token_ids=[1])
