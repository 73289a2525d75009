"""A node's membership shows other nodes that it may have pages, and must confirm invalidations.

Nodes that share a backend keep their memberships in its roster, and the nodes of a fleet keep them
as rules. The membership of a node with a disk never expires, since its pages outlive its process.
"""

from typing import NamedTuple

RENEW_S = 5 * 60.0
"""How often a node renews its membership in a backend's roster or in a fleet. An invalidation waits
for every node whose membership is valid.
"""
SERVES_FOR_S = 50 * 60.0
"""A node that cannot reach the backend or the fleet keeps serving pages from its memory for this
long after it last renewed its membership. It then stops, since it could miss an invalidation.
"""
LISTED_FOR_S = 60 * 60.0
"""How long after a node's last renewal invalidations wait for that node. This is longer than
`SERVES_FOR_S` to allow for clock skew between hosts."""


class NodeIdentity(NamedTuple):
    """The facts about a node that decide how it takes part in invalidations."""

    id: str
    """The node's random id. It is stored in the node's state folder, and so survives restarts."""
    name: str
    has_disk: bool = False
    is_in_fleet: bool = False
