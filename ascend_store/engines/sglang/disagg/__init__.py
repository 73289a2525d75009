"""The pool as a transfer backend between SGLang's prefill and decode servers.

For each request, the ranks of both servers join one room (`rooms`) on the prefill server's
bootstrap port (`bootstrap_server`, `bootstrap_client`). A `session` on each rank writes or reads
chunks of KV through the pool (`pool_transport`), and announces them in the room. No KV passes
through the room. Only `plugin`, `backend` and `rank_info` import SGLang.
"""
