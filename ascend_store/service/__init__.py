"""The entry points of the node's processes, and the assembly of a node from its parts.

`node` knows no optional feature and no admin API, and the features attach only through the
interfaces in `node/plugins.py`. This package imports all of them and wires them together.

    node_process    Runs a node from start to shutdown. `ascend-store serve` calls its `run`.
    embedded_main   The entry point of a node that an engine starts. It calls the same `run`.
    node_assembly   Builds the node, and attaches the features and the admin handlers to it.
    runtime_dirs    Locks the node's folders, and restores them if a cleaner deletes them.
    admin_main      The entry point of the admin process, with the RPCs that the features add.

A running node is a small tree of processes. Only the first serves engines, so a hang or a crash
in gRPC or in a backend's library cannot stall their requests.

    node                the shared memory and the engines' socket
     +- admin process   gRPC, metrics, probes and the fleet
     +- tier children   one for the disk and one for the backend (see `node/tiers`)
     +- segment owner   only if the host contributes memory to the backend
"""
