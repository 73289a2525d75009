"""A client of a Mooncake store.

The library's calls spin on a core until their transfer ends. Over TCP, where its one I/O thread
needs the CPU, that doubles the cost of a byte, and each further caller slows all of them down.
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
from ascend_store_mooncake.config import PEER_TO_PEER, Config

logger = logging.getLogger(__name__)

FILE_BUFFER_BYTES = 128 << 20
"""The library reads a value whose only replica is a file through a buffer of its own."""
_LARGEST_FILE_SHARE = 0.75
"""The share of that buffer that one value can have. The library's allocator rounds sizes up."""
_FILE_BUFFER_POLL_S = 0.005
_NO_ROOM, _NOT_READY, _NOT_FOUND, _BAD_CHECKSUM = -200, -703, -704, -801
_REFUSALS = {
    _NO_ROOM: "it is full, or no owner has given it memory",
    -600: "its master rejects the value, as --memory_allocator=cachelib does from 16 MiB on",
    -1700: "the quota of this tenant_id is used up",
    -1701: "its master has no quota for this tenant_id",
}
"""Of a put, by a store that still serves reads."""
_MASTER_ERRORS = range(-1099, -899)  # of RPC, etcd, and a master that does not lead
_NOT_STARTED = (0, -1, 2**64 - 1)  # by version; polling one of these would crash
_FASTEST_BYTES_PER_S = 8e9
"""Of TCP. Looking sooner would only take the CPU from the transfer."""
_LEASE_S = 5.0
"""The shortest that a master holds a value in place for its reader, unless it is told otherwise."""


class MooncakeBackend(Backend):
    max_keys = 512
    reconnects = True

    def __init__(self, config: Config, timeout_s: float, lend_bytes: int = 0) -> None:
        self._master = config.master_server_address
        self._read_timeout_s = min(timeout_s, _LEASE_S)
        self._has_warned_of_large_files = False
        library.load("store")  # A build that cannot load is a worse fault than a master's absence.
        self._host = library.own_address(config, timeout_s)
        is_tcp = config.protocol == "tcp"
        # Over TCP one thread puts, and its spinning yields to the threads that move the bytes.
        self._putters = Threads(1, "put", partial(os.nice, 10)) if is_tcp else None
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
            # Only an owner needs others to reach it. Its port stays open, so it registers nothing.
            self._must_register = not is_tcp and not (data_port and lend_bytes)
            if data_port and not lend_bytes:
                ports.close(data_port)
        self._page_placement = self._new_placement(config, lend_bytes)
        self._record_placement = self._new_placement(config, lend_bytes)
        # A soft pin lapses, so the records of namespaces that nobody uses do not pile up.
        if action := getattr(library.load("store"), "SoftPinAction", None):
            self._record_placement.soft_pin_action = action.ENABLE
        else:
            self._record_placement.with_soft_pin = True

    def _new_placement(self, config: Config, lend_bytes: int) -> Any:
        placement = library.load("store").ReplicateConfig()
        placement.replica_num = config.replica_num
        if isinstance(config.preferred_segment, str):
            placement.preferred_segment = config.preferred_segment
        elif config.preferred_segment and lend_bytes:
            placement.preferred_segment = self._store.get_hostname()
        return placement

    def register(self, address: int, size_bytes: int) -> None:
        """Over TCP a transfer needs no registration, whose only effect is to let peers in."""
        if self._must_register and (code := self._store.register_buffer(address, size_bytes)):
            raise StoreError(f"Mooncake cannot register the pool's memory: error {code}")

    def close(self) -> None:
        self._store.close()
        if self._putters:
            self._putters.close()

    def _exists(self, keys: list[str]) -> list[Result]:
        known = {1: Result.OK, 0: Result.MISSING, _NOT_READY: Result.MISSING}
        codes = self._answered(self._store.batch_is_exist(keys))
        return [known.get(code, Result.FAILED) for code in codes]

    def _put(self, items: list[Item]) -> list[Result]:
        records = [item for item in items if is_record(item.key)]
        pages = [item for item in items if item not in records]
        results: dict[Item, Result] = {}
        if records:
            results.update(zip(records, self._put_records(records), strict=True))
        if pages:
            results.update(zip(pages, self._put_placed(pages, self._page_placement), strict=True))
        return [results[item] for item in items]

    def _put_records(self, items: list[Item]) -> list[Result]:
        """The library reports success for a key whose earlier put never ended, and stores nothing.

        For a page that is a later miss. A record must be there once its put has succeeded.
        """
        results = self._put_placed(items, self._record_placement)
        for i, found in enumerate(self._exists([item.key for item in items])):
            if results[i] is Result.OK and found is not Result.OK:
                results[i], self.refusal = (
                    Result.FULL,
                    "an unfinished put still holds a record's key",
                )
        return results

    def _put_placed(self, items: list[Item], placement: Any) -> list[Result]:
        put = partial(self._store.batch_put_from, *zip(*items, strict=True), placement)
        codes = self._putters.submit(put).result() if self._putters else put()
        self.refusal = next((_REFUSALS[code] for code in codes if code in _REFUSALS), self.refusal)
        known = {0: Result.OK} | dict.fromkeys(_REFUSALS, Result.FULL)
        return [known.get(code, Result.FAILED) for code in self._answered(codes)]

    def _remove(self, keys: list[str]) -> list[Result]:
        """Forced, since the get that found a value corrupt has just taken a lease on it."""
        codes = self._answered(self._store.batch_remove(keys, force=True))
        return [Result.OK if code in (0, _NOT_FOUND) else Result.FAILED for code in codes]

    def _get_into(self, items: list[Item]) -> list[Result]:
        results = {} if self._engine is None else self._read_from_owners(items)
        if rest := [item for item in items if item.key not in results]:
            codes = self._answered(self._store.batch_get_into(*zip(*rest, strict=True)))
            for item, code in zip(rest, codes, strict=True):
                results[item.key] = self._outcome(item, code)
        return [results[item.key] for item in items]

    def _outcome(self, item: Item, code: int) -> Result:
        if code == _NO_ROOM:
            if item.size_bytes > _LARGEST_FILE_SHARE * FILE_BUFFER_BYTES:
                return self._discard_unreadable_file(item)
            code = self._get_when_the_file_buffer_has_room(item)
        if code == item.size_bytes:
            return Result.OK
        if code in (_NOT_FOUND, _NOT_READY):
            return Result.MISSING
        if code == _BAD_CHECKSUM:  # with MOONCAKE_STORE_CHECKSUM. So answered, it gets removed.
            return Result.WRONG_SIZE
        # A range that is too long has the same code as a transfer that failed.
        (size_bytes,) = self._answered([self._store.get_size(item.key)])
        return Result.WRONG_SIZE if 0 < size_bytes != item.size_bytes else Result.FAILED

    def _get_when_the_file_buffer_has_room(self, item: Item) -> int:
        """The other values of the batch, or another thread's gets, had filled the buffer."""
        deadline = time.monotonic() + self._read_timeout_s
        while True:
            (code,) = self._answered(self._store.batch_get_into(*zip(item)))
            if code != _NO_ROOM or time.monotonic() > deadline:
                return code
            time.sleep(_FILE_BUFFER_POLL_S)

    def _discard_unreadable_file(self, item: Item) -> Result:
        """Remove the key, so that lookups stop finding it and the next save stores it in memory."""
        if not self._has_warned_of_large_files:
            self._has_warned_of_large_files = True
            logger.warning(
                "Mooncake has a shard of %s only as a file, and cannot read back one so large: "
                "such pages are misses once they have left its memory",
                format_size(item.size_bytes),
            )
        return Result.MISSING if self._remove([item.key]) == [Result.OK] else Result.FAILED

    def _read_from_owners(self, items: list[Item]) -> dict[str, Result]:
        """What the library's get does for values in memory, but asleep while they move.

        It leaves out the other keys: the master's answer here does not tell a miss from an outage.
        """
        start = time.monotonic()
        replicas = self._store.batch_get_replica_desc([item.key for item in items])  # with a lease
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
        sources = (
            replica.get_memory_descriptor().buffer_descriptor
            for replica in replicas
            if replica.is_memory_replica()
        )
        return max(sources, key=self._is_on_this_host, default=None)

    def _is_on_this_host(self, source: Any) -> bool:
        """The library writes an IPv6 endpoint sometimes with brackets and sometimes without."""
        return bool(source.transport_endpoint.rpartition(":")[0].strip("[]") == self._host)

    def _wait(self, read: int, start: float, pause_s: float) -> Result:
        while read not in _NOT_STARTED:
            status = self._engine.transfer_check_status(read)
            elapsed_s = time.monotonic() - start
            if status < 0 or elapsed_s > self._read_timeout_s:
                break
            if status:
                return Result.OK
            time.sleep(max(pause_s, elapsed_s / 16))
        return Result.FAILED

    def _answered(self, codes: list[int]) -> list[int]:
        for code in codes:
            if code in _MASTER_ERRORS:
                raise StoreError(f"Mooncake's master at {self._master} is not answering: {code}")
        return codes
