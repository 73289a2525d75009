"""Direct transfer: a worker moves its pages to and from a backend itself, without the node.

A backend whose protocol is bound to the device needs this, since the node has no device. Pages pass
through the rank's `staging` buffer, and the node still answers lookups.

- `transfer_client` is the entry point. It implements `TransferClient`.
- `loads` and `saves` turn reads and writes into gets and puts. They share a `context`, and
  `batch_sizer` decides how many pages go into one call.
- `backend_client` runs the calls on threads, with deadlines and a circuit breaker.
- `control_client` reports the rank's status to the node, and runs the node's proxy requests.
"""

from ascend_store.pool_client.direct.transfer_client import DirectTransferClient

__all__ = ["DirectTransferClient"]
