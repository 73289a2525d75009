"""What a backend's package builds on. docs/guides/storage/write-a-backend.md says how to write one."""

from ascend_store.backend.driver import Driver
from ascend_store.backend.servers import Server, Servers, free_port
from ascend_store.core.backend import Backend, Item, Result, is_record
from ascend_store.utils.threads import Threads

__all__ = [
    "Backend",
    "Driver",
    "Item",
    "Result",
    "Server",
    "Servers",
    "Threads",
    "free_port",
    "is_record",
]
