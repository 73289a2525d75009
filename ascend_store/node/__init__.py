"""The node: the process on each host that owns the pool's shared memory and its lower tiers.

Engines connect to the node over a unix socket. They query which pages it has (a lookup), and take
leases on its memory to copy pages in (a save) or out (a load). The node never copies a page's
bytes itself. It runs on one thread, and everything but `server` is a state machine that is handed
the messages and the time.

Start with `node.py`. `Node._lookup`, `Node._save` and `Node._load` each show one request from its
arrival to its end.

    server               Sockets, the handshake, backpressure and the main loop.
    node                 The three request flows, and the dispatch of every other message.
    lease_scheduler      Owns each save and load until its lease ends, and decides whose turn it is.
    engine_sessions      The connected engines, their counters, and the operator's switches.
    namespace_registry   Remembers what engines have reported about their namespaces.
    status, usage        What `ascend-store status` shows.
    plugins              The interfaces through which optional features attach.
    feature_guard        Turns a feature off when it raises, so that the node survives.
    tag_table            A lossy table of recently seen keys, for the memory tier and the features.
    memory/              The memory tier: page index, allocator, leases, quotas and retention.
    eviction/            The interface of an eviction policy, and LRU.
    tiers/               The disk and the backend: lookups, fetches, write-back, child processes.
    admission/           Whether the memory and a lower tier can serve a load.
    invalidation/        Epoch records in the lower tiers, and the roster of a backend's nodes.

This package imports neither `features` nor `admin`. `service/node_assembly.py` attaches both.
"""
