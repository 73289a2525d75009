"""The lease by which other nodes know that a node may hold pages, and must confirm invalidations.

Nodes that share a backend keep their leases in its roster, and the nodes of a fleet keep them as
rules. A node with a disk has a lease that never ends, since its pages outlast its process.
"""

from typing import NamedTuple

from ascend_store.v1 import admin_pb2 as pb

RENEW_S = 5 * 60.0
SERVES_FOR_S = 50 * 60.0
"""How long after its last renewal a node that is cut off goes on serving from its memory."""
LISTED_FOR_S = 60 * 60.0
"""How long after that renewal other nodes wait for it. The difference allows for their clocks."""


class NodeIdentity(NamedTuple):
    id: str
    """Random, and the same after a restart."""
    name: str
    has_disk: bool = False
    is_in_fleet: bool = False


def member_rule_name(node: str) -> str:
    return f"member/{node}"


def membership(node: str, has_disk: bool, now: float) -> pb.Rule:
    """Return the undated rule that lists a node as a member of its fleet."""
    rule = pb.Rule(name=member_rule_name(node), member=node)
    if not has_disk:
        rule.expire_time.FromSeconds(int(now + LISTED_FOR_S))
    return rule
