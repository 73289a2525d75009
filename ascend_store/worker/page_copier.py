"""The lease-copy-commit loop, through which every load and save of pages goes."""

from collections.abc import Callable, Sequence
from functools import partial

from ascend_store.core.pages import PageRun
from ascend_store.hostcopy import Addresses
from ascend_store.protocol.clients import NO_LIMITS, LoadLimits, TransferClient

CopyBlocks = Callable[[int, Addresses], None]
"""A callback that copies the blocks of one lease. Its arguments are the index of the lease's first
page within the run, and `Lease.addresses`.
"""


class PageCopier:
    """Loads or saves one rank's shards of a run of pages, one lease at a time.

    The pool chooses how many leading pages each lease covers, so a long run takes several leases.
    """

    def __init__(
        self,
        client: TransferClient,
        pages: PageRun,
        shards: Sequence[int],
        *,
        is_load: bool,
        limits: LoadLimits = NO_LIMITS,
    ) -> None:
        self._lease = partial(client.read, limits=limits) if is_load else client.write
        self._pages, self._shards, self._is_load = pages, shards, is_load
        self.num_copied = 0
        """How many of the leading pages have been copied. It stays valid after `copy` has
        raised.
        """

    def copy(self, copy_blocks: CopyBlocks, before_lease: Callable[[], None] | None = None) -> None:
        """Copy the pages that have not been copied yet, so a call after an error resumes the copy.
        For each lease, call `before_lease`, take the lease, and call `copy_blocks` to move the
        bytes.

        An exception from either callback stops the copy, and a lease that is open at that moment is
        not committed. Raise `PoolError` if the pool refuses a lease or fails to end it.
        """
        num_pages = self._pages.num_pages
        while self.num_copied < num_pages:
            if before_lease is not None:
                before_lease()
            with self._lease(self._pages.sliced(self.num_copied, num_pages), self._shards) as lease:
                copy_blocks(self.num_copied, lease.addresses)
                if not self._is_load:
                    lease.commit()
            self.num_copied += len(lease.addresses)
