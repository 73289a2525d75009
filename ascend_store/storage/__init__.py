"""How pages and records are stored in a lower tier, whichever process moves them.

The node's tier children and the ranks under direct transfer share this code, so both read and
write one format. docs/internals/stored-format.md describes it.

- `page_io` turns calls on pages into calls on a `Backend`'s values, and verifies what comes back.
- `bounce_buffer` is the registered memory through which a node moves pages over RDMA.
- `layout_directory` and `slots` keep small records in a store that cannot list its keys.
- `disk` is the built-in backend for the disk tier. It implements `local_backend`.
- `tier_config` turns the settings into drivers.
- `throughput` measures a tier's speed, and `refusal_log` reports why it refuses pages.
"""
