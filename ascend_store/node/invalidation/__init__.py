"""The node's part in making an invalidation hold on every node and in every tier.

Each namespace has an epoch, which is part of every key. `ascend-store invalidate` raises the epoch
and erases nothing: the old pages stay in the tiers, but no lookup uses their keys again. So the
whole problem is that no node may serve a page under an older epoch once the command has exited 0.

The command (`admin/rpcs/invalidation.py`) collects the highest epoch in use, raises it, writes it
to the backend, and waits for every node whose membership is valid. Each node is then in one of
these cases:

1. It has confirmed. It has the new epoch, and passes it on to its engines.
2. It has not confirmed, and its membership is still valid. The command then fails, unless the
   operator declares with `--forget-absent` that the node is gone.
3. Its membership has expired, so the command did not wait for it. But a node stops serving ten
   minutes before the others stop waiting for it, and serves again only once it has caught up. A
   node with a disk is never in this case, because its membership does not expire.
4. It starts later. Its memory is empty, and it reads a tier's epoch record before it serves any
   page from that tier. If the backend has lost the record, the node trusts only the pages that
   were saved since it started.

The modules:

    membership        How long a membership lasts, and a node's identity.
    roster            The memberships and confirmations of the nodes that share a backend
                      (cases 1 to 3).
    fleet_membership  The expiry of this node's membership in a fleet (case 3).
    epoch_records     The epoch records in the disk and the backend (case 4).

`node/tiers/tier_lookup.py` applies these checks to each lookup. The manual lists the limits of the
guarantee in docs/guides/operations/invalidation.md.
"""
