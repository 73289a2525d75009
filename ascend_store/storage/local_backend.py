"""The extra interface of a backend that belongs to a single node."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import TypedDict

from ascend_store.core.backend import Backend
from ascend_store.core.pages import LayoutEntry
from ascend_store.protocol.eviction_scores import EvictionScores
from ascend_store.storage import layout_directory, page_io
from ascend_store.storage.layout_directory import DirectoryEntries


class FolderStatus(TypedDict):
    """The state of one of a disk tier's several folders, as in the admin API's `DiskFolder`."""

    path: str
    error: str
    used_bytes: int
    capacity_bytes: int
    is_scanning: bool


class LocalBackend(Backend):
    """A backend that only one node writes to, such as its disk.

    The node can list the pages of such a backend, learn which pages it has evicted, and give it the
    scores that decide what it evicts next.
    """

    @abstractmethod
    def scan(self, after: str = "") -> Iterator[tuple[str, int]]:
        """Yield the name and the size in bytes of each page that follows the page named `after`.

        The order of the pages stays the same across writes and restarts, so a caller can resume a
        scan from the last name that it saw. This may raise `OSError`.
        """

    @abstractmethod
    def take_evicted(self) -> list[str]:
        """Return the name of one shard of each page that was evicted since the last call.

        Only one thread may call this at a time.
        """

    @abstractmethod
    def set_scores(self, names: dict[int, str], scores: EvictionScores) -> None:
        """Set the eviction scores of some pages.

        `names` maps a page's position in `scores` to the name of one of its shards.
        """

    def exchange(
        self,
        scratch: int,
        directory: bytes,
        ours: Mapping[LayoutEntry, int],
        superseded: Collection[LayoutEntry] = (),
    ) -> DirectoryEntries | None:
        """Call `layout_directory.exchange` on each part of the backend that has its own records,
        and return all of their entries.
        """
        return layout_directory.exchange(self, scratch, directory, ours, superseded)

    def probe(self, scratch: int) -> str:
        """Call `page_io.round_trip` on each part of the backend. Return what failed, or ""."""
        return page_io.round_trip(self, scratch)[1]

    def folders(self) -> list[FolderStatus]:
        """Return the state of each folder, if there are several. This must not block."""
        return []
