"""One rank's KV tensors, and the copies between their blocks and the shards of pages."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from ascend_store.core.jobs import ABSENT, PageCopy
from ascend_store.core.layouts import LayerPart, RankLayout, decode
from ascend_store.core.shard_format import HEADER_BYTES
from ascend_store.hostcopy import Addresses
from ascend_store.worker.copy_plan import CopyPlan, build_copy_plan
from ascend_store.worker.devices import Device, open_device
from ascend_store.worker.tensor_layout import BlockView, view_layer

_MAX_PLANS = 512


class KVCache:
    """One rank's KV tensors, their layout, and the device that copies their blocks."""

    def __init__(
        self, groups: Sequence[Mapping[str, object]], num_blocks: Sequence[int], copy_threads: int
    ) -> None:
        """Describe the tensors and open their device. Raises `UnsupportedError` if it cannot.

        `groups` has each group's layers by name. A layer is a `LayerShard`, or the tensors of a
        layer that is not sharded. `num_blocks` has each group's number of blocks.
        """
        self._layers = [
            {name: view_layer(name, cache, count) for name, cache in layers.items()}
            for layers, count in zip(groups, num_blocks, strict=True)
        ]
        self.layout = RankLayout(
            tuple({name: layer for name, (layer, _) in group.items()} for group in self._layers)
        )
        self.views = [[v for _, views in group.values() for v in views] for group in self._layers]
        self.device: Device = open_device(self.views, copy_threads)
        self._num_blocks = num_blocks
        self._plan = lru_cache(_MAX_PLANS)(partial(_plan, self._layers))

    def copy_blocks(
        self, run: PageCopy, rank: int, first_page: int, payloads: Addresses, *, is_load: bool
    ) -> None:
        """Load or save this rank's blocks of the pages that one lease covers.

        The lease starts at page `first_page` of `run`. `payloads` has a row for each leased page,
        with the host address of each of the rank's shards.
        """
        copy = self.device.load if is_load else self.device.save
        for plan, block_ids, host_addresses in self.blocks_of(
            run, first_page, payloads, rank, is_load
        ):
            copy(plan, block_ids, host_addresses)

    def blocks_of(
        self, run: PageCopy, first_page: int, payloads: Addresses, rank: int, is_load: bool
    ) -> Iterator[tuple[CopyPlan, Addresses, Addresses]]:
        """Yield a (copy plan, block ids, host addresses) triple for each group that has blocks to
        copy in one lease. The addresses have a row for each block and a column for each of
        `plan.sources`.

        `payloads` has a row for each page from `first_page` on, with its address in each of the
        rank's shards. The addresses are valid until that lease ends.
        """
        shape, shards = run.plan.shapes[rank], run.plan.shards[rank]
        for group, all_ids in enumerate(run.block_ids):
            if not (blocks_per_page := len(all_ids) // run.num_pages):
                continue
            plan = self._plan(group, shape.layout, run.plan.is_checkpoint, shards, is_load)
            if plan is None:
                continue
            leased_ids = all_ids[
                first_page * blocks_per_page : (first_page + len(payloads)) * blocks_per_page
            ]
            ids = np.array(leased_ids, np.int64).reshape(len(payloads), blocks_per_page)
            addresses = np.empty((*ids.shape, len(plan.sources)), np.int64)
            # These become raw addresses, so check the bounds of the job's ids and sizes.
            fits = ((ids >= ABSENT) & (ids < self._num_blocks[group])).all()
            for i, (column, preceding_sections, block_bytes) in enumerate(plan.sources):
                offset = sum(
                    run.plan.num_blocks[other] * size for other, size in preceding_sections
                )
                fits &= (
                    HEADER_BYTES + offset + blocks_per_page * block_bytes
                    <= shape.sizes[shards[column]]
                )
                addresses[..., i] = (
                    payloads[:, [column]] + offset + np.arange(blocks_per_page) * block_bytes
                )
            if not fits:
                raise ValueError("a job does not fit this rank's cache")
            if (wanted := (ids != ABSENT) & (payloads[:, :1] != 0)).any():
                yield plan, ids[wanted], addresses[wanted]


def current_device() -> Device:
    """Return the `Device` for this thread's current accelerator, or for the CPU if there is none.
    It is for callers that need a `Device` before they have any KV tensors.
    """
    kind = torch.accelerator.current_accelerator(check_available=True)
    return KVCache([{"probe": torch.empty(1, device=kind or "cpu")}], [1], 1).device


def _plan(
    layers: Sequence[Mapping[str, tuple[LayerPart, Sequence[BlockView]]]],
    group: int,
    layout: bytes,
    is_checkpoint: bool,
    shards: tuple[int, ...],
    is_load: bool,
) -> CopyPlan | None:
    """Build the copy plan between one group's blocks and the shards of a stored layout.

    This is not a method, because an LRU cache of a bound method is a reference cycle, which would
    keep the KV tensors alive until a garbage collection.
    """
    return build_copy_plan(
        group, layers[group], decode(layout).ranges(is_checkpoint), shards, is_load
    )
