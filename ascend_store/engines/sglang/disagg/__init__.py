"""The pool as a transfer backend between SGLang's prefill and decode servers.

The ranks of both meet in a room of the prefill server's, and tell each other there of parcels that
lie in the pool. Only `plugin`, `backend` and `rank` know SGLang.
"""
