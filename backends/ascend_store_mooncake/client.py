"""A client of a Mooncake store.

The library's calls busy-wait until their transfer ends. Over TCP, its one I/O thread needs that CPU
time, so the busy-waiting doubles the CPU cost per byte, and each extra caller slows all the others.
So over TCP this client puts from one low-priority thread, and reads with asynchronous transfers
that it polls.
"""

import logging
import os
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from ascend_store.backend import Backend, Item, Result, Threads, is_record
from ascend_store.core.errors import StoreError
from ascend_store.settings import format_size
from ascend_store_mooncake import library, owner, ports
from ascend_store_mooncake.config import PEER_TO_PEER, MooncakeConfig

logger = logging.getLogger(__name__)

FILE_BUFFER_BYTES = 128 << 20
"""The size of the buffer through which the library reads a value whose only replica is a file."""
_MAX_FILE_BUFFER_SHARE = 0.75
"""The largest fraction of `FILE_BUFFER_BYTES` that a value can take and still be read from a file.
It is below 1, because the library's allocator rounds sizes up.
"""
_FILE_BUFFER_POLL_S = 0.005
_NO_ROOM, _NOT_READY, _NOT_FOUND, _BAD_CHECKSUM = -200, -703, -704, -801
_PUT_REFUSALS = {
    _NO_ROOM: "it is full, or no owner has given it memory",
    -600: "its master rejects the value, as --memory_allocator=cachelib does from 16 MiB on",
    -1700: "the quota of this tenant_id is used up",
    -1701: "its master has no quota for this tenant_id",
}
"""The error codes with which a store refuses a put while it still serves reads."""
# Errors of RPC, of etcd, and of a master that is not the leader.
_MASTER_ERRORS = range(-1099, -899)
_NOT_STARTED = (0, -1, 2**64 - 1)
"""The batch ids that different Mooncake releases return for an asynchronous read that did not
start. Polling such an id crashes the process.
"""
_FASTEST_BYTES_PER_S = 8e9
"""An upper bound on TCP's throughput. It gives the earliest time at which a read can have ended.
Polling the read any sooner would only take CPU from the transfer.
"""
_LEASE_S = 5.0
"""For how long Mooncake's master keeps a value in place after a reader has located it. This is the
shortest default among Mooncake's releases, and limits a read's timeout.
"""


class MooncakeBackend(Backend):
    """A connected Mooncake client. With `lend_bytes`, it also contributes a segment."""

    max_keys = 512
    reconnects = True

    def __init__(self, config: MooncakeConfig, timeout_s: float, lend_bytes: int = 0) -> None:
        self._master = config.master_server_address
        self._read_timeout_s = min(timeout_s, _LEASE_S)
        self._has_warned_of_large_files = False
        library.load("store")  # First, to report a broken build even if the master is down.
        self._host = library.own_address(config, timeout_s)
        is_tcp = config.protocol == "tcp"
        # Over TCP, one low-priority thread runs all puts, so that its busy-waiting yields to the
        # library's I/O thread.
        self._put_thread = Threads(1, "put", partial(os.nice, 10)) if is_tcp else None
        self._engine: Any = None
        with ports.watch() as new_listeners:
            if is_tcp and config.metadata_server == PEER_TO_PEER and not lend_bytes:
                self._engine = library.open_engine(config, self._host)
            moves_data = config.protocol != library.METADATA_ONLY
            self._store = library.open_store(
                config,
                self._host,
                segment_bytes=lend_bytes,
                local_buffer_bytes=FILE_BUFFER_BYTES if moves_data else 0,
                engine=self._engine,
                **(owner.options(config) if lend_bytes else {}),
            )
            try:
                listeners = new_listeners() if library.may_use_tcp(config) else []
                data_port = ports.find_data_port(listeners, is_expected=is_tcp)
            except StoreError:
                self.close()
                raise
            # Only an owner must be reachable. Its data port stays open, so it must not register the
            # pool's memory, which that port would expose.
            self._must_register = not is_tcp and not (data_port and lend_bytes)
            if data_port and not lend_bytes:
                ports.close(data_port)
        self._page_placement = self._new_placement(config, lend_bytes)
        self._record_placement = self._new_placement(config, lend_bytes)
        # Records get a soft pin, which expires, so those of unused namespaces do not accumulate.
        if action := getattr(library.load("store"), "SoftPinAction", None):
            self._record_placement.soft_pin_action = action.ENABLE
        else:
            self._record_placement.with_soft_pin = True

    def _new_placement(self, config: MooncakeConfig, lend_bytes: int) -> Any:
        placement = library.load("store").ReplicateConfig()
        placement.replica_num = config.replica_num
        if isinstance(config.preferred_segment, str):
            placement.preferred_segment = config.preferred_segment
        elif config.preferred_segment and lend_bytes:
            placement.preferred_segment = self._store.get_hostname()
        return placement

    @property
    def needs_registration(self) -> bool:
        return self._must_register

    def register(self, address: int, size_bytes: int) -> None:
        """Register a range of host memory with the library, so that it can transfer values to and
        from that range. Do nothing over TCP, where registering would only expose the range to
        peers.
        """
        if self._must_register and (code := self._store.register_buffer(address, size_bytes)):
            raise StoreError(f"Mooncake cannot register the pool's memory: error {code}")

    def close(self) -> None:
        self._store.close()
        if self._put_thread:
            self._put_thread.close()

    def _exists(self, keys: list[str]) -> list[Result]:
        results_by_code = {1: Result.OK, 0: Result.MISSING, _NOT_READY: Result.MISSING}
        codes = self._check_master(self._store.batch_is_exist(keys))
        return [results_by_code.get(code, Result.FAILED) for code in codes]

    def _put(self, items: list[Item]) -> list[Result]:
        records = [item for item in items if is_record(item.key)]
        pages = [item for item in items if item not in records]
        results: dict[Item, Result] = {}
        if records:
            results.update(zip(records, self._put_records(records), strict=True))
        if pages:
            results.update(zip(pages, self._put_with(pages, self._page_placement), strict=True))
        return [results[item] for item in items]

    def _put_records(self, items: list[Item]) -> list[Result]:
        """Store the pool's records (small values such as epochs), and check that they exist
        afterwards.

        If an earlier put of a key never finished, the library reports success and stores nothing.
        For a page that only causes a later miss, but a record must exist once its put has
        succeeded.
        """
        results = self._put_with(items, self._record_placement)
        for i, found in enumerate(self._exists([item.key for item in items])):
            if results[i] is Result.OK and found is not Result.OK:
                results[i] = Result.FULL
                self.refusal = "an unfinished put still holds a record's key"
        return results

    def _put_with(self, items: list[Item], placement: Any) -> list[Result]:
        put = partial(self._store.batch_put_from, *zip(*items, strict=True), placement)
        codes = self._put_thread.submit(put).result() if self._put_thread else put()
        self.refusal = next(
            (_PUT_REFUSALS[code] for code in codes if code in _PUT_REFUSALS), self.refusal
        )
        results_by_code = {0: Result.OK} | dict.fromkeys(_PUT_REFUSALS, Result.FULL)
        return [results_by_code.get(code, Result.FAILED) for code in self._check_master(codes)]

    def _remove(self, keys: list[str]) -> list[Result]:
        """Remove the keys, even if Mooncake has leased them to a reader.

        The pool removes a value right after a get has found it corrupt, when that get's lease is
        still in force.
        """
        codes = self._check_master(self._store.batch_remove(keys, force=True))
        return [Result.OK if code in (0, _NOT_FOUND) else Result.FAILED for code in codes]

    def _get_into(self, items: list[Item]) -> list[Result]:
        results = {} if self._engine is None else self._read_from_owners(items)
        if remaining := [item for item in items if item.key not in results]:
            codes = self._check_master(self._store.batch_get_into(*zip(*remaining, strict=True)))
            for item, code in zip(remaining, codes, strict=True):
                results[item.key] = self._get_result(item, code)
        return [results[item.key] for item in items]

    def _get_result(self, item: Item, code: int) -> Result:
        """Convert the code of a get, which is the value's size on success, to a `Result`."""
        if code == _NO_ROOM:
            if item.size_bytes > _MAX_FILE_BUFFER_SHARE * FILE_BUFFER_BYTES:
                return self._discard_unreadable_file(item)
            code = self._get_when_the_file_buffer_has_room(item)
        if code == item.size_bytes:
            return Result.OK
        if code in (_NOT_FOUND, _NOT_READY):
            return Result.MISSING
        if code == _BAD_CHECKSUM:  # only with MOONCAKE_STORE_CHECKSUM
            return Result.WRONG_SIZE  # which makes the pool remove the value
        # A range that is too long has the same code as a transfer that failed.
        (size_bytes,) = self._check_master([self._store.get_size(item.key)])
        return Result.WRONG_SIZE if 0 < size_bytes != item.size_bytes else Result.FAILED

    def _get_when_the_file_buffer_has_room(self, item: Item) -> int:
        """Retry a get until the library has room for it or the read timeout passes, and return the
        library's last code.

        The library reads values that are stored in files through one shared buffer, so a get fails
        while other gets fill that buffer.
        """
        deadline = time.monotonic() + self._read_timeout_s
        while True:
            (code,) = self._check_master(self._store.batch_get_into(*zip(item)))
            if code != _NO_ROOM or time.monotonic() > deadline:
                return code
            time.sleep(_FILE_BUFFER_POLL_S)

    def _discard_unreadable_file(self, item: Item) -> Result:
        """Remove a key whose value is in a file that cannot be read, so that lookups stop finding
        it and the next save stores it in memory.
        """
        if not self._has_warned_of_large_files:
            self._has_warned_of_large_files = True
            logger.warning(
                "Mooncake has a shard of %s only as a file, and cannot read back one so large: "
                "such pages are misses once they have left its memory",
                format_size(item.size_bytes),
            )
        return Result.MISSING if self._remove([item.key]) == [Result.OK] else Result.FAILED

    def _read_from_owners(self, items: list[Item]) -> dict[str, Result]:
        """Read values from the memory of the segments that hold them, and return each key's result.
        This does what the library's own get does, but without busy-waiting.

        Keys for which Mooncake's master lists no replica in memory are left out of the result,
        because that reply does not distinguish a miss from an outage.
        """
        start = time.monotonic()
        replicas = self._store.batch_get_replica_desc([item.key for item in items])  # leases them
        results, reads = {}, {}
        for key, address, size_bytes in items:
            if (source := self._nearest(replicas.get(key, ()))) is None:
                continue
            if source.size != size_bytes:
                results[key] = Result.WRONG_SIZE
                continue
            reads[key] = self._engine.batch_transfer_async_read(
                source.transport_endpoint, [address], [source.buffer_address], [size_bytes]
            )
        pause_s = sum(item.size_bytes for item in items) / _FASTEST_BYTES_PER_S
        return results | {key: self._wait(read, start, pause_s) for key, read in reads.items()}

    def _nearest(self, replicas: Sequence[Any]) -> Any:
        """Return a replica in memory, preferably on this host, or None if there is none."""
        sources = (
            replica.get_memory_descriptor().buffer_descriptor
            for replica in replicas
            if replica.is_memory_replica()
        )
        return max(sources, key=self._is_on_this_host, default=None)

    def _is_on_this_host(self, source: Any) -> bool:
        """Return whether a replica is local. An IPv6 endpoint may or may not have brackets."""
        return bool(source.transport_endpoint.rpartition(":")[0].strip("[]") == self._host)

    def _wait(self, read: int, start: float, pause_s: float) -> Result:
        """Poll an asynchronous read until it completes, fails or times out."""
        while read not in _NOT_STARTED:
            status = self._engine.transfer_check_status(read)
            elapsed_s = time.monotonic() - start
            if status < 0 or elapsed_s > self._read_timeout_s:
                break
            if status:
                return Result.OK
            time.sleep(max(pause_s, elapsed_s / 16))
        return Result.FAILED

    def _check_master(self, codes: list[int]) -> list[int]:
        """Return the codes unchanged. Raise `StoreError` if one shows that the master is down."""
        for code in codes:
            if code in _MASTER_ERRORS:
                raise StoreError(f"Mooncake's master at {self._master} is not answering: {code}")
        return codes
