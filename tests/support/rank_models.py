"""Layer lists of small models, and helpers that run prompts on the engine of `ranks`."""

from ascend_store import Kind
from ascend_store.client import pb
from tests.support.nodes import eventually
from tests.support.ranks import ModelLayer

DENSE = [ModelLayer()] * 4
HYBRID = [ModelLayer(Kind.STATE, (8, 1, 1), False), ModelLayer(Kind.WINDOW), ModelLayer()] * 2


def shard_files(folder):
    return [path for path in folder.glob("v1/*/as1-*") if path.stat().st_size != 16 << 10]


MODELS = {"dense": DENSE, "hybrid": HYBRID, "states": HYBRID[:1]}
MEMORY, DISK, BACKEND = pb.TIER_MEMORY, pb.TIER_DISK, pb.TIER_BACKEND


def ask(nodes, engine, tokens, **options):
    """Run a prompt, wait until its saves have ended, and return the length of its hit."""
    hit = engine.ask(tokens, **options)
    assert engine.save_failure is None
    eventually(lambda: not nodes.status()["leased_bytes"])
    return hit


def await_namespace(client, engine):
    eventually(lambda: engine.namespace_info.id in [each.id for each in client.list_namespaces()])
