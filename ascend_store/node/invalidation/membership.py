"""The lease by which other nodes know that a node may hold pages, and must confirm invalidations.

Nodes that share a backend keep their leases in its roster, and the nodes of a fleet keep them as
rules. A node with a disk has a lease that never ends, since its pages outlast its process.
"""

from typing import NamedTuple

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
