"""A rank's KV buffers, which SGLang gives by address, and their mapping to another TP size."""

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
    """The buffers that share one list of block ids: KV pages, one kind of state, or first tokens.

    In each buffer, a block is `num_rows` rows, and each row has this rank's share of the
    `num_heads` heads. Data that is replicated on all ranks counts as one head. Data that cannot be
    divided for another TP size counts as one head for each rank.

    A *writer* is a prefill rank, and a *reader* is a decode rank.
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
        """Describe a rank's buffers. Each of `buffers` is `(address, total bytes, bytes per
        block)`, and `rank` is `(TP rank, TP size)`.
        """
        self.name, self.device = name, device
        self._heads, self._num_rows = HeadRange(num_heads, 1), num_rows
        table = np.array([buffer for buffer in buffers if buffer[2]], np.int64).reshape(-1, 3)
        self._addresses, total_bytes, self._block_bytes = table.T
        self._num_blocks = min((total_bytes // self._block_bytes).tolist(), default=0)
        self._rank, self._own = rank, self._heads.of_part(*rank)
        self._head_bytes, remainder = np.divmod(self._block_bytes, num_rows * len(self._own))
        if remainder.any():
            raise ValueError(f"the blocks of {name} do not have {len(self._own)} heads")
        self.plan = cache(self._plan)
        self.writers = cache(self._writers)

    @property
    def layout_summary(self) -> str:
        """A description of the buffers' sizes per head, which a prefill and a decode server
        compare.

        It does not depend on the TP size, unless the data cannot be divided for another TP size.
        """
        sizes = self._head_bytes.tolist()
        return f"{self._num_rows * sum(sizes)} bytes in {len(sizes)} buffers, {digest(sizes)[:12]}"

    def block_ids(self, given: object) -> Addresses:
        """Return the block ids in `given` as a flat array, which is empty if `given` is None or the
        group has no buffers.

        Raise `ValueError` if an id is out of range, because the ids are turned into raw addresses.
        """
        is_empty = given is None or not len(self._addresses)
        ids = np.array([] if is_empty else given, np.int64).ravel()
        if ((ids < 0) | (ids >= self._num_blocks)).any():
            raise ValueError(f"a block of {self.name} lies outside its buffers")
        return ids

    def readers(self, num_readers: int) -> list[int]:
        """Return the decode ranks that need this rank's blocks."""
        rank, size = self._rank
        return [
            reader
            for reader in range(num_readers)
            if rank in self.writers((reader, num_readers), size)
        ]

    def _writers(self, reader: tuple[int, int], num_writers: int) -> dict[int, range]:
        """Return a dict from prefill rank to the range of heads that one decode rank reads from it.

        `reader` is the decode rank as `(TP rank, TP size)`, and `num_writers` is the prefill
        server's TP size.

        If several writers hold the same head, the reader takes it from the writer whose position in
        its TP group corresponds to the reader's.
        """
        (rank, size), wanted = reader, self._heads.of_part(*reader)
        found, done = {}, wanted.start
        for writer in range(rank * num_writers // size, cdiv((rank + 1) * num_writers, size)):
            writer_heads = self._heads.of_part(writer, num_writers)
            if (stop := min(wanted.stop, writer_heads.stop)) > done >= writer_heads.start:
                found[writer], done = range(done, stop), stop
        if done != wanted.stop:
            raise ValueError(f"{num_writers} ranks do not have all the heads of {self.name}")
        return found

    def _plan(self, writer: int, num_writers: int) -> CopyPlan:
        """Return the plan that copies between this rank's blocks and a writer's blocks in a chunk.

        In a chunk, one block is the writer's block from each buffer, concatenated. The plan has one
        span for each buffer and row, which covers the heads that this rank takes from the writer:

            offset in the own block      = (row * len(own) + heads.start - own.start) * head_bytes
            offset in the writer's block = the same, with `writer_heads` in place of `own`

        If both ranks have the same heads, all rows merge into one span.
        """
        own, writer_heads = self._own, self._heads.of_part(writer, num_writers)
        heads = self.writers(self._rank, num_writers)[writer]
        num_rows = 1 if own == writer_heads else self._num_rows
        head_bytes = (self._head_bytes * (self._num_rows // num_rows))[:, None]
        rows, writer_bytes = np.arange(num_rows), head_bytes * len(writer_heads) * num_rows
        own_offsets = (rows * len(own) + heads.start - own.start) * head_bytes
        writer_offsets = (rows * len(writer_heads) + heads.start - writer_heads.start) * head_bytes
        strides = self._block_bytes[:, None]
        columns = np.broadcast_arrays(
            strides.cumsum(0) - strides + own_offsets,
            self._addresses[:, None] + own_offsets,
            strides,
            0,
            writer_bytes.cumsum(0) - writer_bytes + writer_offsets,
            len(heads) * head_bytes,
        )
        source = CopySource(0, (), int(writer_bytes.sum()))
        return CopyPlan(0, (source,), *(column.flatten() for column in columns))
