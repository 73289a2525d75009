"""One rank's part in one request's transfer: `SendSession` or `ReceiveSession`."""

import logging
import secrets
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import inf

from ascend_store.core.reasons import PoolError, Reason
from ascend_store.engines.sglang.disagg import room_messages
from ascend_store.engines.sglang.disagg.bootstrap_client import BootstrapClient
from ascend_store.engines.sglang.disagg.buffer_groups import BufferGroup
from ascend_store.engines.sglang.disagg.pool_transport import (
    CHUNK_BYTES,
    Chunk,
    ChunkOwner,
    PoolTransport,
)
from ascend_store.engines.sglang.disagg.room_messages import Join, Leave, Met, Ready, Received, Sent
from ascend_store.hostcopy import Addresses

logger = logging.getLogger(__name__)

_NUM_THREADS = 8
"""Most of them wait, for room in the node or for the backend."""
_CAUSES = {
    Reason.NO_BACKEND: "the two servers use different nodes, which need a backend in common",
    Reason.POOL_FULL: "its node has no room; give it more memory",
    Reason.SAVE_SHED: "the backend did not take the pages; see `ascend-store status`",
    Reason.EVICTED: "the pages are gone. Has a node restarted, or do the nodes' backends differ?",
    Reason.NODE_DOWN: "its node is not running, or is of an older release",
}

Wait = Callable[[], None]
"""Returns once the engine's earlier work on the blocks has ended."""


@dataclass
class TransferContext:
    """What the transfers of one rank share."""

    rank: int
    size: int
    groups: Sequence[BufferGroup]
    """The KV pages come first."""
    transport: PoolTransport
    timeout_s: float
    terms: dict[str, str] = field(default_factory=dict)
    is_hashing: bool = False

    def __post_init__(self) -> None:
        self.threads = ThreadPoolExecutor(_NUM_THREADS, "ascend-store-handover")
        self.place = self.transport.memory.location_id
        self.sessions: weakref.WeakSet[TransferSession] = weakref.WeakSet()
        self._links: dict[tuple[str, int], BootstrapClient] = {}

    def link(self, address: tuple[str, int]) -> BootstrapClient:
        if address not in self._links or self._links[address].has_ended:
            self._links = {at: link for at, link in self._links.items() if not link.has_ended}
            self._links[address] = BootstrapClient(*address, self.timeout_s)
        return self._links[address]


class _EndedError(Exception):
    pass


class TransferSession(ABC):
    """One rank's state for one request's transfer.

    The engine's thread makes the calls. None of them raises, or waits for longer than one copy.
    `has_failed` turns true only once nothing touches the request's blocks any more.
    """

    _IS_DECODE: bool

    def __init__(self, context: TransferContext, wait_s: float, user: object) -> None:
        """`wait_s` is for the other server. If `user` is collected, the request was dropped."""
        self._station, self._wait_s, self._user = context, wait_s, weakref.ref(user)
        self._name = room_messages.server_name(self._IS_DECODE)
        self._changed = threading.Condition()
        self._link: BootstrapClient | None = None
        self._ticket = self._num_copies = self.epoch = 0
        self._deadline = inf
        self._has_ended = self.has_failed = self.has_succeeded = False
        self.terms, self.reason, self._address = context.terms, "", ""
        self.met: Met | None = None
        context.sessions.add(self)

    def join(
        self,
        address: tuple[str, int],
        room: int,
        prompt: str = "",
        has_old_kv: bool = False,
        epoch: int = 0,
    ) -> None:
        at, self._address = self._station, f"{address[0]}:{address[1]}"
        self.epoch = epoch
        join = Join(
            room=str(room),
            is_decode=self._IS_DECODE,
            rank=at.rank,
            size=at.size,
            place=at.place,
            terms=self.terms,
            prompt=prompt,
            has_old_kv=has_old_kv,
            is_hashing=at.is_hashing,
            epoch=epoch,
        )
        with self._changed:
            while not (link := at.link(address)).admit(self, join):
                pass  # it has only just ended, and the next is new
            self._link, self._ticket = link, join.id

    def fail(self, reason: str) -> None:
        with self._changed:
            self.reason = self.reason or reason[: room_messages.MAX_REASON_CHARS]
            self._end()
            self.has_failed = not self.has_succeeded

    def abort(self, what: str = "aborted the request") -> None:
        with self._changed:
            self.has_succeeded = False
            self.fail(f"{self._name} {what}")

    def close(self) -> None:
        with self._changed:
            if self.has_succeeded:
                self._end()
            else:
                self.abort("gave the request up")

    def on_message(self, message: room_messages.Reply) -> None:
        with self._changed:
            if isinstance(message, Leave):
                self.fail(message.reason)
            elif not self._has_ended:
                with self._failing():
                    self._on_reply(message)

    def check(self, now: float) -> None:
        with self._changed:
            if self._user() is None:
                self.close()
            elif not self.has_succeeded and (why := self._overdue(now)):
                self.fail(f"{Reason.HANDOVER_LATE}: {why}")

    @abstractmethod
    def _on_reply(self, message: room_messages.Reply) -> None: ...

    @abstractmethod
    def _overdue(self, now: float) -> str: ...

    def _end(self) -> None:
        self._has_ended = True
        self._send_to_room(Leave(reason=self.reason), is_last=True)
        self._changed.wait_for(lambda: not self._num_copies)

    def _send_to_room(
        self, message: Ready | Sent | Received | Leave, is_last: bool = False
    ) -> None:
        if self._link is not None:
            message.id = self._ticket
            self._link.send(message, is_last)

    def _start(self, job: Callable[[ChunkOwner], None], wait: Wait) -> None:
        def run() -> None:
            with self._failing():
                self._check_open()
                wait()
                deadline = time.monotonic() + self._station.timeout_s
                job(ChunkOwner(deadline, self._check_open, self._using_blocks))

        self._station.threads.submit(run)

    def _check_open(self) -> None:
        if self._has_ended:
            raise _EndedError

    @contextmanager
    def _using_blocks(self) -> Iterator[None]:
        with self._changed:
            self._check_open()
            self._num_copies += 1
        try:
            yield
        finally:
            with self._changed:
                self._num_copies -= 1
                self._changed.notify_all()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except _EndedError:
            pass
        except PoolError as error:
            cause = _CAUSES.get(error.reason, "see `ascend-store status`")
            self.fail(f"{error.reason} on {self._name}: {cause}")
        except Exception as error:  # it must cost this request, and not the server
            logger.exception("a transfer failed")
            self.fail(f"{Reason.COPY_FAILED} on {self._name}: {error}")


@dataclass
class _Unacknowledged:
    readers: set[int]
    deadline: float = inf
    """Set once the chunk is announced. Until then, the transport enforces the deadline."""


class SendSession(TransferSession):
    """The prefill side. It owns the chunks, and succeeds once the decode server has them all."""

    _IS_DECODE = False

    def __init__(self, context: TransferContext, wait_s: float, user: object) -> None:
        super().__init__(context, wait_s, user)
        self._deadline = time.monotonic() + wait_s
        self._owed: dict[bytes, _Unacknowledged] = {}
        self._counts = [0] * len(context.groups)
        self._is_all_sent, self._busy_since = False, 0.0
        self.has_begun, self.num_bytes = False, 0
        self.busy_s = 0.0
        """The total time for which at least one chunk was in transit."""

    def send(self, blocks: Sequence[object], wait: Wait, is_last: bool) -> None:
        """`blocks` has the next block ids of each group, or None."""
        with self._changed, self._failing():
            self._check_open()
            assert self.met is not None
            self.has_begun, wanted = True, self.met.ready.counts
            ids = [g.block_ids(b) for g, b in zip(self._station.groups, blocks, strict=True)]
            counts = [count + len(more) for count, more in zip(self._counts, ids, strict=True)]
            if is_last and counts != wanted:
                self.fail(f"{self._name} has {counts} blocks, and the other has room for {wanted}")
                return
            for number, some in enumerate(ids):
                if len(some):
                    self._pack(number, some, self.met.places, wait)
            self._counts, self._is_all_sent = counts, is_last
            self.has_succeeded = is_last and not self._owed

    def _pack(self, number: int, ids: Addresses, places: list[str], wait: Wait) -> None:
        at, group = self._station, self._station.groups[number]
        if not (readers := group.readers(len(places))):
            return
        plan = group.plan(at.rank, at.size)
        is_remote = any(places[reader] != at.place for reader in readers)
        self.num_bytes += len(ids) * plan.sources[0].block_bytes
        step = max(1, CHUNK_BYTES // plan.sources[0].block_bytes)
        if not self._owed:
            self._busy_since = time.monotonic()
        for start in range(0, len(ids), step):
            key, some = secrets.token_bytes(16), ids[start : start + step]
            first = self._counts[number] + start
            sent = Sent(
                writer=at.rank, readers=readers, key=key, group=number, first=first, count=len(some)
            )
            self._owed[key] = _Unacknowledged(set(readers))
            chunk = Chunk(key, group.device, plan, some, is_remote)
            self._start(partial(self._put, chunk, sent), wait)

    def _put(self, chunk: Chunk, sent: Sent, owner: ChunkOwner) -> None:
        transport, name = self._station.transport, chunk.key.hex()
        try:
            transport.put(chunk, name, owner)
            with self._changed:
                self._check_open()
                self._owed[chunk.key].deadline = owner.deadline
                self._send_to_room(sent)
        except Exception:
            transport.release(name)
            raise

    def _on_reply(self, message: room_messages.Reply) -> None:
        if isinstance(message, Met):
            self.met = message
        elif isinstance(message, Received) and (owed := self._owed.get(message.key)):
            owed.readers.discard(message.reader)
            if not owed.readers:
                del self._owed[message.key]
                self._station.transport.release(message.key.hex())
            if not self._owed:
                self.busy_s += time.monotonic() - self._busy_since
                self.has_succeeded = self._is_all_sent

    def _overdue(self, now: float) -> str:
        if self.met is None and now > self._deadline:
            return f"no decode server was ready for this request within {self._wait_s:g} s"
        if any(now > owed.deadline for owed in self._owed.values()):
            return f"the decode server did not take its pages within {self._station.timeout_s:g} s"
        return ""

    def _end(self) -> None:
        super()._end()
        while self._owed:
            self._station.transport.release(self._owed.popitem()[0].hex())


class ReceiveSession(TransferSession):
    """The decode side. It succeeds once every block that it expects is written."""

    _IS_DECODE = True

    def __init__(self, context: TransferContext, wait_s: float, user: object) -> None:
        super().__init__(context, wait_s, user)
        self._ids: list[Addresses] = []
        self._wait: Wait = lambda: None
        self._missing: Counter[tuple[int, int]] = Counter()
        """Blocks, by group and writer."""

    def expect(self, blocks: Sequence[object], num_cached_tokens: int, wait: Wait) -> None:
        """`blocks` has each group's block ids, or None."""
        with self._changed, self._failing():
            self._check_open()
            self._ids = [g.block_ids(b) for g, b in zip(self._station.groups, blocks, strict=True)]
            self._wait, self._deadline = wait, time.monotonic() + self._wait_s
            self._send_to_room(
                Ready(num_cached_tokens=num_cached_tokens, counts=[*map(len, self._ids)])
            )

    def _on_reply(self, message: room_messages.Reply) -> None:
        at = self._station
        if isinstance(message, Met) and self.met is None:
            self.met = message
            for number, (group, ids) in enumerate(zip(at.groups, self._ids, strict=True)):
                for writer in group.writers((at.rank, at.size), len(message.places)):
                    self._missing[number, writer] = len(ids)
        elif isinstance(message, Sent) and self.met is not None:
            ids = self._ids[message.group][message.first :][: message.count]
            if min(len(ids), self._missing[message.group, message.writer]) < message.count:
                raise ValueError("the prefill server sent blocks that were not asked for")
            group, places = at.groups[message.group], self.met.places
            plan = group.plan(message.writer, len(places))
            is_remote = places[message.writer] != at.place
            chunk = Chunk(message.key, group.device, plan, ids, is_remote)
            self._start(partial(self._get, chunk, message), self._wait)

    def _get(self, chunk: Chunk, sent: Sent, owner: ChunkOwner) -> None:
        rank = self._station.rank
        self._station.transport.get(chunk, f"{chunk.key.hex()}/{rank}", owner)
        with self._changed:
            self._check_open()
            self._send_to_room(Received(writer=sent.writer, reader=rank, key=sent.key))
            self._missing[sent.group, sent.writer] -= sent.count
            self.has_succeeded = not any(self._missing.values())

    def _overdue(self, now: float) -> str:
        if now <= self._deadline:
            return ""
        what = "send all of this request" if self.met else "get this request"
        return f"the prefill server at {self._address} did not {what} within {self._wait_s:g} s"
