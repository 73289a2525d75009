"""One rank's KV tensors, and the copies between their blocks and its shards of pages."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ascend_store.core.jobs import ABSENT, Run
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.core.shards import RankLayout
from ascend_store.hostcopy import Addresses
from ascend_store.worker.devices import Device, open_device
from ascend_store.worker.layout import view_blocks


class Cache:
    def __init__(
        self, groups: Sequence[Mapping[str, object]], num_blocks: Sequence[int], copy_threads: int
    ) -> None:
        """`groups` has each group's tensors by name. Raises if it cannot describe one."""
        views = [
            {name: view_blocks(name, tensor, count) for name, tensor in layers.items()}
            for layers, count in zip(groups, num_blocks, strict=True)
        ]
        self.layout = RankLayout(
            tuple(sum(view.block_bytes for view in group.values()) for group in views),
            tuple({name: view.form for name, view in group.items()} for group in views),
        )
        self.views = [list(group.values()) for group in views]
        self.device: Device = open_device(self.views, copy_threads)
        self._num_blocks = num_blocks

    def blocks_of(
        self, run: Run, first_page: int, payloads: Addresses, shard: int
    ) -> Iterator[tuple[int, Addresses, Addresses]]:
        """Per group, the blocks to copy for some pages of a run, and where in those each lies."""
        offset, room = 0, run.shapes[shard].sizes[shard] - HEADER_BYTES
        for group, block_bytes in enumerate(self.layout.block_bytes):
            count = len(run.block_ids[group]) // run.num_pages
            listed = run.block_ids[group][first_page * count : (first_page + len(payloads)) * count]
            ids = np.array(listed, np.int64).reshape(len(payloads), count)
            addresses = payloads[:, None] + offset + np.arange(count) * block_bytes
            offset += count * block_bytes
            # These become raw addresses, so trust neither the job's ids nor its sizes.
            inside = (ids >= ABSENT) & (ids < self._num_blocks[group])
            if not inside.all() or offset > room:
                raise ValueError("a job does not fit this rank's cache")
            wanted = (ids != ABSENT) & (payloads != 0)[:, None]
            if block_bytes and wanted.any():
                yield group, ids[wanted], addresses[wanted]
