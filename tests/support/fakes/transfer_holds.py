"""Helpers that create holds and save in-transit pages on the fake node of `lower_tiers`."""

from ascend_store.core.pages import IN_TRANSIT, PageOwner
from ascend_store.protocol import wire
from tests.support.fakes.memory_tier import chain

TRANSIT = PageOwner(IN_TRANSIT)


def create_hold(node, pages, name="a", to_backend=False, owner=None):
    """Create a hold, and return the list to which its delivery's error or None is appended."""
    errors, request = [], wire.CreateHold(name=name, runs=[pages], ttl_s=10, to_backend=to_backend)
    node.holds.create(
        owner or node.client_leases, request, lambda reply: errors.append(reply.error)
    )
    return errors


def begin(node, pages):
    (grant,) = node.ask(wire.WriteLeaseRequest(pages=pages, shards=[0]))
    return grant


def send(node, pages):
    grant = begin(node, pages)
    node.tiers.leases.end(node.client_leases, grant.id, commit=True)
    node.settle()
    return grant.error


def flood(node, name="other"):
    for i in range(64):
        keys = chain(f"{name} {i}", 4)
        node.find(keys)
        node.save(keys)
