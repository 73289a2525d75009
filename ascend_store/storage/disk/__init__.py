"""The disk tier: a backend that keeps each value in a file, within a size limit.

- `store` is the backend. It enforces the limit, evicts, and scans the folder after a restart.
- `index` knows in memory which shards exist, and which page to evict next.
- `files` owns the folder and writes the files, and `reader` reads them.
- `reclaim` deletes pages when the node needs the space for its own files.

docs/internals/stored-format.md describes the folder.
"""

from ascend_store.storage.disk.files import check
from ascend_store.storage.disk.store import DiskBackend

__all__ = ["DiskBackend", "check"]
