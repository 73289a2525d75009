"""The disk tier's store: values in files, within a limit. See docs/format.md."""

from ascend_store.disk.files import check
from ascend_store.disk.store import Disk

__all__ = ["Disk", "check"]
