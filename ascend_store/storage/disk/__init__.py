"""The disk tier: a backend that keeps each value in a file, within a size limit for each folder.

One folder:

- `store` is the backend. It runs the calls, the writer threads and the background upkeep.
- `page_folder` enforces the limit, evicts, and scans the folder after a restart.
- `index` knows in memory which shards exist, and which page to evict next.
- `files` names, creates and deletes the files. `writer` and `reader` move their bytes, with the
  buffers of `direct_io`.

Several folders:

- `drive_set` is the backend. It spreads the pages, and keeps every record in every folder.
- `drive` takes one folder out of service when it fails or stalls. `cancellation` makes it safe to
  stop waiting for that folder.

`checks` refuses bad folders before a node starts, and `reclaim` deletes pages when the node needs
the space for its own files. docs/internals/stored-format.md describes a folder.
"""

from ascend_store.storage.disk.checks import check, check_all
from ascend_store.storage.disk.drive_set import DriveSet
from ascend_store.storage.disk.store import DiskBackend

__all__ = ["DiskBackend", "DriveSet", "check", "check_all"]
