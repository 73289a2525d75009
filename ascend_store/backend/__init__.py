"""The public interface that a backend's package builds on.

A package provides a `Driver`, which reads the configuration and connects, and a `Backend`, which
stores and fetches values. With `Servers` it can also start a small store for trials and tests.
`conformance` checks the result. docs/guides/storage/write-a-backend.md explains the steps.
"""

from ascend_store.backend.driver import Driver, Lanes
from ascend_store.backend.servers import Server, Servers, free_port
from ascend_store.core.backend import Backend, Item, Result, is_record
from ascend_store.utils.threads import Threads

__all__ = [
    "Backend",
    "Driver",
    "Item",
    "Lanes",
    "Result",
    "Server",
    "Servers",
    "Threads",
    "free_port",
    "is_record",
]
