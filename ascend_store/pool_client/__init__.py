"""The engine's side of the pool: how an engine finds its node, looks pages up and moves them.

- `lookup_client` serves the engine's scheduler. It asks the node which pages exist.
- A `TransferClient` serves each worker. It grants leases on host memory, which the worker copies
  pages from and to. `transfer_mode` picks one of the two implementations: `transfer_client` leases
  the node's shared memory, and `direct` leases a staging buffer that it exchanges with a backend.
- Both halves reach the node through a `connection`.
- `host_registration` registers (page-locks) the leased memory with the worker's device.
- `embedded_node` starts a node if none runs, and `startup_check` compares the node's settings with
  the engine's. `node_control` lets a command read a node's status or stop it.
"""

from ascend_store.utils import logs

logs.limit_own_loggers()  # Every process of an engine imports this package.
