"""One coroutine for each RPC. They run in the admin process, and ask the nodes' handlers.

`context` defines what an RPC is given. `rules`, `invalidation`, `prompts` and `passthrough` have
the RPCs, and `names` and `paging` are their helpers.
"""
