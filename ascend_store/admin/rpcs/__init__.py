"""One coroutine for each RPC. They run in the admin process, and call the nodes' handlers.

`context` defines what an RPC is given. `rules`, `invalidation`, `prompts` and `passthrough` have
the RPCs, and `names` and `paging` are their helpers.
"""
