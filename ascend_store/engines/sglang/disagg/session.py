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
from ascend_store.engines.sglang.disagg.room_messages import (
    Join,
    Leave,
    Paired,
    Ready,
    Received,
    Sent,
)
from ascend_store.hostcopy import Addresses

logger = logging.getLogger(__name__)

_NUM_THREADS = 8
"""The number of threads that copy chunks for one rank. Most of the time they wait for free memory
in the node, or for the backend.
"""
_CAUSES = {
    Reason.NO_BACKEND: "the two servers use different nodes, which need a backend in common",
    Reason.POOL_FULL: "its node has no room; give it more memory",
    Reason.SAVE_SHED: "the backend did not accept the pages; see `ascend-store status`",
    Reason.EVICTED: "the pages are gone. Has a node restarted, or do the nodes' backends differ?",
    Reason.NODE_DOWN: "its node is not running, or is of an older release",
}

Wait = Callable[[], None]
"""A function that blocks until the engine's earlier work on the blocks has finished."""


@dataclass
class TransferContext:
    """The state that all transfer sessions of one rank share."""

    rank: int
    size: int
    groups: Sequence[BufferGroup]
    """The rank's buffer groups. The first is the KV pages."""
    transport: PoolTransport
    timeout_s: float
    compat_fields: dict[str, str] = field(default_factory=dict)
    is_hashing: bool = False

    def __post_init__(self) -> None:
        self.threads = ThreadPoolExecutor(_NUM_THREADS, "ascend-store-handover")
        self.location_id = self.transport.transfer_client.location_id
        self.sessions: weakref.WeakSet[TransferSession] = weakref.WeakSet()
        self._clients: dict[tuple[str, int], BootstrapClient] = {}

    def client_for(self, address: tuple[str, int]) -> BootstrapClient:
        """Return the connection to this room server. One that has ended is replaced."""
        if address not in self._clients or self._clients[address].has_ended:
            self._clients = {
                known: client for known, client in self._clients.items() if not client.has_ended
            }
            self._clients[address] = BootstrapClient(*address, self.timeout_s)
        return self._clients[address]


class _EndedError(Exception):
    """Raised inside a job that copies a chunk of KV, to stop the job once its transfer session has
    ended.
    """


class TransferSession(ABC):
    """One rank's state for one request's transfer.

    The engine's thread calls the public methods. None of them raises, or waits for longer than one
    copy. `has_failed` becomes true only after all copies of the request's blocks have ended, so
    SGLang may then free the blocks.
    """

    _IS_DECODE: bool

    def __init__(self, context: TransferContext, wait_s: float, handle: object) -> None:
        """Create a session that waits up to `wait_s` for the other server.

        `handle` is the object that SGLang keeps for this session. If it is garbage-collected,
        SGLang has dropped the request, and the session closes itself.
        """
        self._context, self._wait_s, self._handle = context, wait_s, weakref.ref(handle)
        self._server_name = room_messages.server_name(self._IS_DECODE)
        self._changed = threading.Condition()
        self._client: BootstrapClient | None = None
        self._session_id = self._num_copies = self.epoch = 0
        self._deadline = inf
        self._has_ended = self.has_failed = self.has_succeeded = False
        self.compat_fields, self.reason, self._address = context.compat_fields, "", ""
        self.paired: Paired | None = None
        context.sessions.add(self)

    def join(
        self,
        address: tuple[str, int],
        room: int,
        prompt: str = "",
        has_old_kv: bool = False,
        epoch: int = 0,
    ) -> None:
        """Enter a room on the room server at `address`. `Join` describes the other arguments."""
        context, self._address = self._context, f"{address[0]}:{address[1]}"
        self.epoch = epoch
        join = Join(
            room=str(room),
            is_decode=self._IS_DECODE,
            rank=context.rank,
            size=context.size,
            location_id=context.location_id,
            compat_fields=self.compat_fields,
            prompt=prompt,
            has_old_kv=has_old_kv,
            is_hashing=context.is_hashing,
            epoch=epoch,
        )
        with self._changed:
            while not (client := context.client_for(address)).join(self, join):
                pass  # that connection has just ended, and the next one will be new
            self._client, self._session_id = client, join.id

    def fail(self, reason: str) -> None:
        """End the session with an error, once the copies in progress have finished."""
        with self._changed:
            self.reason = self.reason or reason[: room_messages.MAX_REASON_CHARS]
            self._end()
            self.has_failed = not self.has_succeeded

    def abort(self, action: str = "aborted the request") -> None:
        """Fail the session, even if it has already succeeded.

        The error message is this server's name followed by `action`, which says what the server
        did.
        """
        with self._changed:
            self.has_succeeded = False
            self.fail(f"{self._server_name} {action}")

    def close(self) -> None:
        """Leave the room. A session that has not succeeded is aborted."""
        with self._changed:
            if self.has_succeeded:
                self._end()
            else:
                self.abort("abandoned the request")

    def on_message(self, message: room_messages.Reply) -> None:
        with self._changed:
            if isinstance(message, Leave):
                self.fail(message.reason)
            elif not self._has_ended:
                with self._fail_on_error():
                    self._on_reply(message)

    def check_timeouts(self, now: float) -> None:
        """End the session if a deadline has passed, or if SGLang has dropped the request."""
        with self._changed:
            if self._handle() is None:
                self.close()
            elif not self.has_succeeded and (message := self._timeout_message(now)):
                self.fail(f"{Reason.HANDOVER_LATE}: {message}")

    @abstractmethod
    def _on_reply(self, message: room_messages.Reply) -> None: ...

    @abstractmethod
    def _timeout_message(self, now: float) -> str: ...

    def _end(self) -> None:
        self._has_ended = True
        self._send_to_room(Leave(reason=self.reason), is_last=True)
        self._changed.wait_for(lambda: not self._num_copies)

    def _send_to_room(
        self, message: Ready | Sent | Received | Leave, is_last: bool = False
    ) -> None:
        if self._client is not None:
            message.id = self._session_id
            self._client.send(message, is_last)

    def _submit(self, job: Callable[[ChunkOwner], None], wait: Wait) -> None:
        """Run a copy job on the thread pool, after `wait` has returned."""

        def run() -> None:
            with self._fail_on_error():
                self._check_open()
                wait()
                deadline = time.monotonic() + self._context.timeout_s
                job(ChunkOwner(deadline, self._check_open, self._using_blocks))

        self._context.threads.submit(run)

    def _check_open(self) -> None:
        if self._has_ended:
            raise _EndedError

    @contextmanager
    def _using_blocks(self) -> Iterator[None]:
        """Keep the session from ending while a copy uses the request's blocks."""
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
    def _fail_on_error(self) -> Iterator[None]:
        try:
            yield
        except _EndedError:
            pass
        except PoolError as error:
            cause = _CAUSES.get(error.reason, "see `ascend-store status`")
            self.fail(f"{error.reason} on {self._server_name}: {cause}")
        except Exception as error:  # a bug must fail this request, and not the server
            logger.exception("a transfer failed")
            self.fail(f"{Reason.COPY_FAILED} on {self._server_name}: {error}")


@dataclass
class _Unacknowledged:
    """A chunk that some of its readers have not yet acknowledged."""

    readers: set[int]
    deadline: float = inf
    """The monotonic time by which all of the chunk's readers must acknowledge it.

    It is infinite until the chunk has been written to the pool and announced to the readers,
    because `PoolTransport` enforces the deadline during the write.
    """


class SendSession(TransferSession):
    """A prefill rank's side of one request's P/D transfer.

    It writes the request's KV to the pool in chunks, and holds each chunk there until the decode
    ranks have read it. It succeeds once they have read all the chunks.
    """

    _IS_DECODE = False

    def __init__(self, context: TransferContext, wait_s: float, handle: object) -> None:
        super().__init__(context, wait_s, handle)
        self._deadline = time.monotonic() + wait_s
        self._unacknowledged: dict[bytes, _Unacknowledged] = {}
        self._counts = [0] * len(context.groups)
        self._is_all_sent, self._busy_since = False, 0.0
        self.has_begun, self.num_bytes = False, 0
        self.busy_s = 0.0
        """The total time for which at least one chunk was in transit."""

    def send(self, blocks: Sequence[object], wait: Wait, is_last: bool) -> None:
        """Start sending more of the request's blocks to the decode server.

        `blocks` has one entry for each buffer group: the ids of its next blocks, or None. `wait`
        blocks until the engine has written them. `is_last` marks the request's last call.
        """
        with self._changed, self._fail_on_error():
            self._check_open()
            assert self.paired is not None
            self.has_begun, wanted = True, self.paired.ready.counts
            ids = [
                group.block_ids(given)
                for group, given in zip(self._context.groups, blocks, strict=True)
            ]
            counts = [
                count + len(new_ids) for count, new_ids in zip(self._counts, ids, strict=True)
            ]
            if is_last and counts != wanted:
                self.fail(
                    f"{self._server_name} has {counts} blocks, and the other has room for {wanted}"
                )
                return
            for group_index, part in enumerate(ids):
                if len(part):
                    self._send_chunks(group_index, part, self.paired.location_ids, wait)
            self._counts, self._is_all_sent = counts, is_last
            self.has_succeeded = is_last and not self._unacknowledged

    def _send_chunks(
        self, group_index: int, ids: Addresses, location_ids: list[str], wait: Wait
    ) -> None:
        context, group = self._context, self._context.groups[group_index]
        if not (readers := group.readers(len(location_ids))):
            return
        plan = group.plan(context.rank, context.size)
        is_remote = any(location_ids[reader] != context.location_id for reader in readers)
        self.num_bytes += len(ids) * plan.sources[0].block_bytes
        step = max(1, CHUNK_BYTES // plan.sources[0].block_bytes)
        if not self._unacknowledged:
            self._busy_since = time.monotonic()
        for start in range(0, len(ids), step):
            key, part = secrets.token_bytes(16), ids[start : start + step]
            first = self._counts[group_index] + start
            sent = Sent(
                writer=context.rank,
                readers=readers,
                key=key,
                group=group_index,
                first=first,
                count=len(part),
            )
            self._unacknowledged[key] = _Unacknowledged(set(readers))
            chunk = Chunk(key, group.device, plan, part, is_remote)
            self._submit(partial(self._put, chunk, sent), wait)

    def _put(self, chunk: Chunk, sent: Sent, owner: ChunkOwner) -> None:
        transport, name = self._context.transport, chunk.key.hex()
        try:
            transport.put(chunk, name, owner)
            with self._changed:
                self._check_open()
                self._unacknowledged[chunk.key].deadline = owner.deadline
                self._send_to_room(sent)
        except Exception:
            transport.release(name)
            raise

    def _on_reply(self, message: room_messages.Reply) -> None:
        if isinstance(message, Paired):
            self.paired = message
        elif isinstance(message, Received) and (pending := self._unacknowledged.get(message.key)):
            pending.readers.discard(message.reader)
            if not pending.readers:
                del self._unacknowledged[message.key]
                self._context.transport.release(message.key.hex())
            if not self._unacknowledged:
                self.busy_s += time.monotonic() - self._busy_since
                self.has_succeeded = self._is_all_sent

    def _timeout_message(self, now: float) -> str:
        if self.paired is None and now > self._deadline:
            return f"no decode server was ready for this request within {self._wait_s:g} s"
        if any(now > pending.deadline for pending in self._unacknowledged.values()):
            return f"the decode server did not take its pages within {self._context.timeout_s:g} s"
        return ""

    def _end(self) -> None:
        super()._end()
        while self._unacknowledged:
            self._context.transport.release(self._unacknowledged.popitem()[0].hex())


class ReceiveSession(TransferSession):
    """A decode rank's side of one request's P/D transfer.

    It reads the chunks of KV that the prefill ranks announce, and succeeds once all the blocks that
    it expects have been filled.
    """

    _IS_DECODE = True

    def __init__(self, context: TransferContext, wait_s: float, handle: object) -> None:
        super().__init__(context, wait_s, handle)
        self._ids: list[Addresses] = []
        self._wait: Wait = lambda: None
        self._missing_blocks: Counter[tuple[int, int]] = Counter()
        """For each `(buffer group index, prefill rank)`, the number of blocks that have yet to
        arrive.
        """

    def expect(self, blocks: Sequence[object], num_cached_tokens: int, wait: Wait) -> None:
        """Tell the prefill ranks that this decode rank has allocated its blocks and is ready to
        receive.

        `blocks` has one entry for each buffer group: the ids of the blocks to fill, or None.
        `num_cached_tokens` is the prefix that this server already has. `wait` blocks until the
        engine's earlier writes to the blocks have ended.
        """
        with self._changed, self._fail_on_error():
            self._check_open()
            self._ids = [
                group.block_ids(given)
                for group, given in zip(self._context.groups, blocks, strict=True)
            ]
            self._wait, self._deadline = wait, time.monotonic() + self._wait_s
            self._send_to_room(
                Ready(num_cached_tokens=num_cached_tokens, counts=[*map(len, self._ids)])
            )

    def _on_reply(self, message: room_messages.Reply) -> None:
        context = self._context
        if isinstance(message, Paired) and self.paired is None:
            self.paired = message
            for group_index, (group, ids) in enumerate(zip(context.groups, self._ids, strict=True)):
                for writer in group.writers(
                    (context.rank, context.size), len(message.location_ids)
                ):
                    self._missing_blocks[group_index, writer] = len(ids)
        elif isinstance(message, Sent) and self.paired is not None:
            ids = self._ids[message.group][message.first :][: message.count]
            if min(len(ids), self._missing_blocks[message.group, message.writer]) < message.count:
                raise ValueError("the prefill server sent blocks that were not asked for")
            group, location_ids = context.groups[message.group], self.paired.location_ids
            plan = group.plan(message.writer, len(location_ids))
            is_remote = location_ids[message.writer] != context.location_id
            chunk = Chunk(message.key, group.device, plan, ids, is_remote)
            self._submit(partial(self._get, chunk, message), self._wait)

    def _get(self, chunk: Chunk, sent: Sent, owner: ChunkOwner) -> None:
        rank = self._context.rank
        self._context.transport.get(chunk, f"{chunk.key.hex()}/{rank}", owner)
        with self._changed:
            self._check_open()
            self._send_to_room(Received(writer=sent.writer, reader=rank, key=sent.key))
            self._missing_blocks[sent.group, sent.writer] -= sent.count
            self.has_succeeded = not any(self._missing_blocks.values())

    def _timeout_message(self, now: float) -> str:
        if now <= self._deadline:
            return ""
        action = "send all of this request" if self.paired else "get this request"
        return f"the prefill server at {self._address} did not {action} within {self._wait_s:g} s"
