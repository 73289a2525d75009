"""The node's lower tiers: the disk and the backend.

Each lower tier is reached through a child process. A backend's library may hang for a minute, hold
the GIL, crash, or write into a buffer after it has reported a failure, and a disk can stall a
thread for ever. Only a process can be ended in every such case.

In the node's process:

- `tier_lookup` finds out which pages the tiers have, `fetch` brings pages into memory, and
  `write_back` copies saved pages to the tiers. `layout_registry` tracks the stored layouts.
- `lookup_bursts` limits how many lookups query the tiers at once, and merges their calls.
- All of them send their calls through `tier_client`, which owns one tier's child, the deadlines
  and the circuit breaker. `processes` creates the clients, and shuts them down.
- `child_group` makes several processes act as that one child, for a library that needs them.
- `segment_owner` supervises the child whose memory this host contributes to the backend.
- `direct_ranks` tracks the ranks that use direct transfer. They read and write the backend's
  metadata for a node whose own client can move no data.

In the child, `child_main` receives the `child_messages`, and `child_calls` carries them out.
"""
