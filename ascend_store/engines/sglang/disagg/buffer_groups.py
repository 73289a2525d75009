"""A rank's buffers, which SGLang gives by address, and how they lie in another rank's."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ascend_store.core.math import cdiv
from ascend_store.core.namespace import digest
from ascend_store.hostcopy import Addresses
from ascend_store.worker.copy_plan import CopyPlan, CopySource
from ascend_store.worker.devices import Device
from ascend_store.worker.tensor_layout import HeadRange


class BufferGroup:
    """Buffers that one list of block ids indexes: the KV pages, a kind of state, or first tokens.

    In each buffer a block is `num_rows` rows, each with this rank's share of `num_heads`. What all
    ranks hold alike has one head, and what cannot be cut has one for each rank.
    """

    def __init__(
        self,
        name: str,
        buffers: Sequence[tuple[int, int, int]],
        device: Device,
        rank: tuple[int, int],
        num_heads: int,
        num_rows: int = 1,
    ) -> None:
        """`buffers` has each one's address, its bytes and a block's. `rank` is one of so many."""
        self.name, self.device = name, device
        self._heads, self._num_rows = HeadRange(num_heads, 1), num_rows
        table = np.array([each for each in buffers if each[2]], np.int64).reshape(-1, 3)
        self._addresses, total_bytes, self._block_bytes = table.T
        self._num_blocks = min((total_bytes // self._block_bytes).tolist(), default=0)
        self._rank, self._own = rank, self._heads.of_part(*rank)
        self._head_bytes, rest = np.divmod(self._block_bytes, num_rows * len(self._own))
        if rest.any():
            raise ValueError(f"the blocks of {name} do not have {len(self._own)} heads")
        self.plan = cache(self._plan)
        self.writers = cache(self._writers)

    @property
    def form(self) -> str:
        """The same at any TP size from which this group can be read."""
        sizes = self._head_bytes.tolist()
        return f"{self._num_rows * sum(sizes)} bytes in {len(sizes)} buffers, {digest(sizes)[:12]}"

    def block_ids(self, given: object) -> Addresses:
        """These become raw addresses, so they are checked."""
        is_empty = given is None or not len(self._addresses)
        ids = np.array([] if is_empty else given, np.int64).ravel()
        if ((ids < 0) | (ids >= self._num_blocks)).any():
            raise ValueError(f"a block of {self.name} lies outside its buffers")
        return ids

    def readers(self, num_readers: int) -> list[int]:
        """The other server's ranks that need this rank's blocks."""
        rank, size = self._rank
        return [at for at in range(num_readers) if rank in self.writers((at, num_readers), size)]

    def _writers(self, reader: tuple[int, int], num_writers: int) -> dict[int, range]:
        """The heads that a reader takes from each. Of replicas, it takes the one opposite."""
        (rank, size), wanted = reader, self._heads.of_part(*reader)
        found, done = {}, wanted.start
        for writer in range(rank * num_writers // size, cdiv((rank + 1) * num_writers, size)):
            theirs = self._heads.of_part(writer, num_writers)
            if (stop := min(wanted.stop, theirs.stop)) > done >= theirs.start:
                found[writer], done = range(done, stop), stop
        if done != wanted.stop:
            raise ValueError(f"{num_writers} ranks do not have all the heads of {self.name}")
        return found

    def _plan(self, writer: int, num_writers: int) -> CopyPlan:
        """Between this rank's blocks and those that a writer sends, its buffers end to end."""
        own, theirs = self._own, self._heads.of_part(writer, num_writers)
        heads = self.writers(self._rank, num_writers)[writer]
        num_rows = 1 if own == theirs else self._num_rows
        head_bytes = (self._head_bytes * (self._num_rows // num_rows))[:, None]
        rows, their_bytes = np.arange(num_rows), head_bytes * len(theirs) * num_rows
        here = (rows * len(own) + heads.start - own.start) * head_bytes
        there = (rows * len(theirs) + heads.start - theirs.start) * head_bytes
        strides = self._block_bytes[:, None]
        columns = np.broadcast_arrays(
            strides.cumsum(0) - strides + here,
            self._addresses[:, None] + here,
            strides,
            0,
            their_bytes.cumsum(0) - their_bytes + there,
            len(heads) * head_bytes,
        )
        source = CopySource(0, (), int(their_bytes.sum()))
        return CopyPlan(0, (source,), *(column.flatten() for column in columns))
