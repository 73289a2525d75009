"""The `Store` class, through which a program with its own KV tensors uses the pool.

It runs the same store scheduler and worker as the engines' connectors, one call at a time.
"""

import itertools
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ascend_store.compat import Self
from ascend_store.core.block_hashing import STORE, StoreHasher
from ascend_store.core.errors import StoreError, UnsupportedError
from ascend_store.core.jobs import ABSENT, JobOutcome
from ascend_store.core.keys import BlockTable, KeyScope
from ascend_store.core.namespace import Namespace
from ascend_store.core.pages import LayoutEntry
from ascend_store.core.reasons import Mode
from ascend_store.core.shard_map import ShardMap
from ascend_store.core.specs import CacheSpec, Group, Kind
from ascend_store.pool_client.lookup_client import NodeLookupClient
from ascend_store.pool_client.transfer_mode import open_transfer_client
from ascend_store.scheduler.control_state import ControlState
from ascend_store.scheduler.job_tracker import Release
from ascend_store.scheduler.request import RequestInfo
from ascend_store.scheduler.save_plan import SavePolicy
from ascend_store.scheduler.store_scheduler import StoreScheduler
from ascend_store.settings import Settings, load_settings
from ascend_store.storage.tier_config import direct_driver
from ascend_store.worker.devices import Device
from ascend_store.worker.devices.cpu import CpuDevice
from ascend_store.worker.devices.streamed import StreamedDevice
from ascend_store.worker.kv_cache import KVCache, current_device
from ascend_store.worker.tensor_memo import Caches, TensorMemo
from ascend_store.worker.worker import Worker

Tables = Sequence[Sequence[int]]
"""A prompt's block tables: `tables[g]` lists the block ids of group g, in token order."""

_load_ids = itertools.count(1)
_MAX_REMEMBERED_HASHES = 1 << 17


class _CacheInfo(NamedTuple):
    """All that a `Store` derives from the tensors of a call."""

    cache: KVCache
    num_blocks: list[int]
    shards: ShardMap
    scope: KeyScope


class Store:
    """Saves and loads the KV cache of token sequences.

    Calls block, and any thread may make them. A pool that is dead, slow or full causes no
    exception: `load` returns 0, and `save` returns False.
    """

    def __init__(
        self, model: Mapping[str, object], groups: Sequence[Group], **settings: object
    ) -> None:
        """Open a store for one model. `settings` override those from the environment.

        `model` becomes the namespace. It must hold, as JSON values, everything other than the
        tokens that determines the KV.
        """
        self._settings = load_settings(settings)
        hash_block_size = math.lcm(*(group.block_size for group in groups))
        self._spec = CacheSpec(tuple(groups), hash_block_size=hash_block_size)
        fields = {f"model.{name}": value for name, value in model.items()}
        fields |= {"engine": "api", "tenant": self._settings.tenant}
        namespace = Namespace.of(self._spec, self._settings.cache_prefix, **fields)
        try:
            _ = namespace.id  # hashing the fields checks that they are JSON values
        except TypeError as error:
            raise UnsupportedError(f"model must hold only JSON values: {error}") from None
        self._namespace = namespace
        self._lock = threading.Lock()
        self._closed, self._pid = False, os.getpid()
        self._transfer_client = open_transfer_client(
            self._settings, _transfer_device(self._settings), 1
        )
        self._lookup_client = NodeLookupClient(self._settings)
        self._has_registered_memory = False
        self._name, self._control = str(model.get("name", "")), ControlState()
        self._layout_entry: LayoutEntry | None = None  # known once a call passes tensors
        self._lookup_client.describe(self._name, "api", namespace)
        self._load_history, self._thread_state = _LoadHistory(), threading.local()
        self._hasher = StoreHasher(self._spec.alignment)
        self._cache_infos = TensorMemo(self._describe_cache)
        self._worker = Worker(self._transfer_client, rank=0)

    @property
    def epoch(self) -> int:
        """The namespace's epoch, as seen by the calling thread's last `load` or `save`.

        An epoch is a number in every key. Each invalidation raises it, which makes all earlier
        pages unreachable.
        """
        return getattr(self._thread_state, "epoch", self._latest_epoch)

    @property
    def _latest_epoch(self) -> int:
        return self._control.epoch(self._namespace.id)

    def load(self, tokens: ArrayLike, caches: Caches, tables: Tables | None = None) -> int:
        """Load the longest stored prefix of `tokens` into `caches`, and return its length.

        The prefix never includes the last token, which the model must compute to get its logits.
        `caches` has each group's tensors, whose dimension 0 counts blocks. `tables` has each
        group's block ids in token order. By default, block i holds the i-th block of tokens.
        """
        with self._lock:
            call = self._begin(tokens, caches, tables, may_load=True)
            call.admit(SavePolicy(prompt=False, output=False))
            call.store.request_finished(call.prompt.id, 0)
            is_loaded = self._run_jobs(call)
            epoch = self._thread_state.epoch = self._latest_epoch
            num_hit = call.num_hit if is_loaded and epoch == call.epoch else 0
            self._load_history.add(call.hashes, epoch if num_hit else None)
            return num_hit

    def save(
        self,
        tokens: ArrayLike,
        caches: Caches,
        tables: Tables | None = None,
        *,
        epoch: int | None = None,
    ) -> bool:
        """Store the full blocks of these tokens, and return whether the pool accepted all of them.

        In `tables`, -1 marks a block that is no longer available. A state group needs a table, with
        a block id only at positions where that block holds the state at the block's end.

        Nothing is stored if the KV was computed on top of loaded pages that an operator has since
        invalidated. By default, those pages are assumed to be from this store's last `load` of the
        prompt. If they are from an earlier `load`, pass the value that `Store.epoch` had after it.
        """
        if tables is None and any(group.kind is Kind.STATE for group in self._spec.groups):
            raise UnsupportedError("saving a state group requires the tables argument")
        with self._lock:
            call = self._begin(tokens, caches, tables, may_load=False)
            call.admit(SavePolicy())
            latest = self._thread_state.epoch = self._latest_epoch
            epochs = epoch, self._load_history.epoch_of(call.hashes)
            is_stale = any(each is not None and each < latest for each in epochs)
            if is_stale:
                call.store.stop_saving()
            call.store.on_tokens_scheduled(call.prompt.id, call.prompt.num_tokens)
            call.store.request_finished(call.prompt.id, call.prompt.num_tokens)
            is_refused = is_stale or self._control.mode is Mode.OFF
            return self._run_jobs(call) and not is_refused and call.can_resume()

    def close(self) -> None:
        """Disconnect from the pool. Later calls of `load` and `save` raise `StoreError`."""
        with self._lock:
            self._closed = True
            self._cache_infos.clear()
            self._worker.close()
            self._transfer_client.close()
            self._lookup_client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(
        self, tokens: ArrayLike, caches: Caches, tables: Tables | None, may_load: bool
    ) -> "_Call":
        """Validate the arguments of a `load` or a `save`, and build the request for it."""
        if self._closed:
            raise StoreError("this store is closed")
        if self._pid != os.getpid():  # the threads and the connection belong to the parent
            raise StoreError("this store was opened before a fork: open one in this process")
        spec, ids = self._spec, _token_ids(tokens)
        if len(caches) != len(spec.groups) or not all(
            isinstance(group, Sequence) and group for group in caches
        ):
            raise UnsupportedError(
                f"expected a list of tensors for each of {len(spec.groups)} groups"
            )
        cache, num_blocks, shards, scope = self._cache_infos.get(caches)
        if shards.layout_entry != self._layout_entry:
            self._layout_entry = shards.layout_entry
            namespace_info = self._namespace.info(spec, shards.layout_entry, STORE, [self._name])
            self._lookup_client.describe(self._name, "api", self._namespace, namespace_info)
        # A save's lookup only finds the pages to skip, so it has no request id and counts no miss.
        request_id = f"load-{self._pid}-{next(_load_ids)}" if may_load else ""
        hashes = self._hasher.hashes(ids.tobytes())
        prompt = RequestInfo(
            id=request_id,
            scope=scope,
            hashes=hashes,
            num_tokens=len(ids),
            num_prompt_tokens=len(ids),
            may_load=may_load,
        )
        end = spec.longest_hit(len(ids)) if may_load else spec.align(len(ids))
        table = _checked_table(spec, tables, num_blocks, end, allow_gaps=not may_load)
        store = StoreScheduler(
            spec, shards, self._lookup_client, _UnmanagedBlocks(), control=self._control
        )
        return _Call(store, prompt, hashes, cache, table)

    def _describe_cache(self, caches: Caches) -> _CacheInfo:
        """Read the layout of these tensors, and prepare their device for copies."""
        num_blocks = [max(1, (*np.shape(group[0]), 1)[0]) for group in caches]
        named = [
            {f"group {g}, tensor {i}": tensor for i, tensor in enumerate(group)}
            for g, group in enumerate(caches)
        ]
        cache = KVCache(named, num_blocks, self._settings.copy_threads)
        if isinstance(cache.device, CpuDevice):
            cache.device.are_saves_awaited = True
        # Only a `StreamedDevice` needs host registration.
        if not self._has_registered_memory and isinstance(cache.device, StreamedDevice):
            self._has_registered_memory = True
            self._transfer_client.register_for(cache.device)
        layout = replace(cache.layout, node=self._transfer_client.location_id)
        shards = ShardMap(self._spec, [layout])
        return _CacheInfo(cache, num_blocks, shards, KeyScope(self._namespace, shards.id))

    def _run_jobs(self, call: "_Call") -> bool:
        """Run the call's copies to completion, and return whether all of them succeeded."""
        jobs = call.store.take_jobs()
        if isinstance(call.cache.device, CpuDevice):
            ended = [(job, self._worker.run(job, call.cache)) for job in jobs]
        else:
            self._worker.submit(jobs, call.cache)
            try:
                self._worker.wait_for_all()
            finally:  # even after Ctrl-C, no copy may still write to the caller's tensors
                self._worker.wait_for_all()
                ended = self._worker.take_ended()
        call.store.update_from_outcomes(JobOutcome(job.id, failure) for job, failure in ended)
        return not any(failure for _, failure in ended)


class _Call:
    """One call of `load` or `save`. It is the only request of its own `StoreScheduler`."""

    def __init__(
        self,
        store: StoreScheduler,
        prompt: RequestInfo,
        hashes: list[bytes],
        cache: KVCache,
        table: BlockTable,
    ) -> None:
        self.hashes = hashes
        self.store, self.prompt, self.cache, self._table = store, prompt, cache, table
        self.num_hit = self.epoch = 0

    def admit(self, policy: SavePolicy) -> None:
        """Wait for the lookup, and then plan the request's load and its saves."""
        while (match := self.store.get_num_new_matched_tokens(self.prompt, 0)) is None:
            time.sleep(0.001)  # the lookup's deadline bounds this loop
        self.num_hit = match.num_tokens
        self.epoch = self.store.control.epoch(self.prompt.scope.namespace.id)
        self.store.update_state_after_alloc(
            self.prompt.id, self.num_hit, self._table, self._table, policy
        )

    def can_resume(self) -> bool:
        """Return whether the caller's block tables have every block that a later request needs in
        order to resume from the prompt's last block boundary.
        """
        end = self.store.spec.align(self.prompt.num_tokens)
        needed = [group.blocks_to_resume(end) for group in self.store.spec.groups]
        return not any(
            ABSENT in self._table(group, blocks.start, blocks.stop)
            for group, blocks in enumerate(needed)
        )


class _LoadHistory:
    """Remembers the namespace's epoch at each recent `Store.load`.

    `Store.save` consults it, so that KV computed on top of invalidated pages is not stored under
    the new epoch.
    """

    def __init__(self) -> None:
        self._epochs: OrderedDict[bytes, int | None] = OrderedDict()
        """Maps a block hash to the epoch at which a prompt was loaded, or to None if the load
        missed. Each prompt has two entries: the hashes of its first and last blocks.
        """

    def add(self, hashes: list[bytes], epoch: int | None) -> None:
        for block in hashes[:1] + hashes[-1:]:
            self._epochs[block] = epoch
            self._epochs.move_to_end(block)
        while len(self._epochs) > _MAX_REMEMBERED_HASHES:
            self._epochs.popitem(last=False)

    def epoch_of(self, hashes: list[bytes]) -> int | None:
        """Return the epoch of the `load` that supplied the prefix of a prompt that is being saved,
        given the prompt's block hashes. Return None if that load missed or is not remembered.

        The load is taken to be the latest one of the longest loaded prompt that is a prefix of this
        prompt. If there is no such prompt, it is the latest load with the same first block.
        """
        known = (block for block in reversed(hashes) if block in self._epochs)
        return self._epochs.get(next(known, b""))


class _UnmanagedBlocks:
    """A `BlockManager` that keeps no refcounts. `Store` needs none, because its calls return only
    after every copy has ended, so the caller cannot reuse a block too early.
    """

    num_blocks = 1 << 62

    def ref(self, block_ids: Sequence[int]) -> Release:
        return lambda: None


def _transfer_device(settings: Settings) -> Device:
    """Return the device to open the transfer client with: the calling thread's current device under
    direct transfer, and otherwise the CPU as a placeholder.

    Direct transfer needs the real device when it connects to the backend. That happens before any
    call has passed a tensor, so the device cannot be taken from one.
    """
    return CpuDevice(1) if direct_driver(settings) is None else current_device()


def _integers(values: ArrayLike, name: str) -> NDArray[Any]:
    """Return `values` as an array of integers. `name` is what the error calls them otherwise."""
    ids = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise UnsupportedError(f"{name} must be one sequence of integers")
    return ids


def _token_ids(tokens: ArrayLike) -> NDArray[np.int64]:
    return _integers(tokens, "tokens").astype("<i8", copy=False)


def _checked_table(
    spec: CacheSpec, tables: Tables | None, num_blocks: list[int], end: int, allow_gaps: bool
) -> BlockTable:
    """Validate the caller's block tables for the first `end` tokens, and return a `BlockTable`."""
    if tables is not None and len(tables) != len(spec.groups):
        raise UnsupportedError(f"expected a table for each of {len(spec.groups)} groups")
    checked = []
    for g, (group, count) in enumerate(zip(spec.groups, num_blocks, strict=True)):
        needed = end // group.block_size
        table = np.arange(min(count, needed)) if tables is None else tables[g][:needed]
        ids = _integers(table, f"the table of group {g}")
        if len(ids) < needed:
            raise UnsupportedError(
                f"group {g} has {len(ids)} blocks, and these tokens take {needed}"
            )
        if ((ids < (ABSENT if allow_gaps else 0)) | (ids >= count)).any():
            raise UnsupportedError(f"the table of group {g} names a block outside 0 to {count - 1}")
        checked.append(ids.tolist())
    return lambda group, start, stop: checked[group][start:stop]
