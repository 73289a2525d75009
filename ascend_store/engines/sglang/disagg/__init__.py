"""The backend for P/D transfer between SGLang's prefill and decode servers, through the pool.

A *room* is SGLang's word for the rendezvous of one request, named by its `bootstrap_room`. The
ranks of both servers join the room (`rooms`) on the prefill server's bootstrap port
(`bootstrap_server`, `bootstrap_client`). On each rank a `session` writes or reads chunks of KV
through the pool (`pool_transport`), and announces them in the room (`room_messages`). No KV passes
through the room.

`plugin` registers the classes of `backend` with SGLang, and `rank_info` describes a rank's buffers
as `buffer_groups`. Only `plugin`, `backend` and `rank_info` import SGLang.
"""
