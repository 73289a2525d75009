"""The disk tier's store: values in files, within a limit. See docs/internals/stored-format.md."""

from ascend_store.storage.disk.files import check
from ascend_store.storage.disk.store import DiskBackend

__all__ = ["DiskBackend", "check"]
