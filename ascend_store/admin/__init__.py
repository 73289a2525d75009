"""The admin API: gRPC, access control, metrics and health probes.

It runs in a child process of the node, so that gRPC and TLS never hold the node's GIL. One call
takes this path:

1. `server/` accepts the call, checks the caller's role and decodes the request.
2. A coroutine in `rpcs/` validates the request, hashes its prompt, and sends it to `nodes.Nodes`,
   which is the process's own node or a whole fleet.
3. `node_client` sends a `messages.HandlerCall` to the node's process.
4. There `supervisor` passes the call to a function in `handlers/`, which runs in short slices on
   the node's event loop and returns that node's part of the response.
5. The coroutine joins the parts of all nodes into one response.

A call that changes a rule uses `Nodes.replicate`, and `rule_sync` carries the rule to the node.
Features plug in through `Nodes`, `rpcs.context.RpcModule` and `http_server.CountNearMisses`, and
are wired in `service/admin_main.py`.
"""
