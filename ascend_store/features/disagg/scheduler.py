"""Hands a request from a prefill engine to a decode engine, in the pool's ordinary pages.

The first makes an `PrefillTransfer`, whose `TransferParams` travels with the request. The second `DecodeWait`s for it.

One API call can be many requests: one for each prompt of a list, times one for each of `n` samples.
Its response leaves when the last of them has finished, and has room for only one receipt. So the
prefill engine keeps the pages of a `PromptBatch` together, and a decode request that is given the receipt
of another prompt works out for itself which pages will come.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple, Protocol

from ascend_store.core.hit_rule import Hit
from ascend_store.core.jobs import PageCopy
from ascend_store.core.keys import HashChain
from ascend_store.core.namespace import digest
from ascend_store.core.pages import PageRun
from ascend_store.core.reasons import Reason
from ascend_store.protocol.clients import HOLDER_MARK
from ascend_store.scheduler.pending_lookup import PendingLookup

logger = logging.getLogger(__name__)

BRIEF_S = 0.25
"""How long to wait for the next page, where it is doubtful that any is on its way."""
_MIN_POLL_S, _MAX_POLL_S = 0.002, 0.05
_POLL_SHARE = 1 / 8
"""Of the time waited so far, which is the most that polling adds to it."""
_MAX_STRIKES = 6
_MAX_SENDERS = 1024
_MAX_WARNINGS = 64
_ANY_SENDER, _NO_SENDER = "any", "none"


class TransferParams(NamedTuple):
    """What a decode engine is told. It comes back as user input."""

    sender: str = ""
    """Random, for each start of a prefill engine."""
    namespace: str = ""
    num_tokens: int = 0
    """The hit that it has stored."""
    name: str = ""
    """Follows from the last page's key, so the reader can tell whether it would find that page."""
    refusal: Reason | None = None
    """Why the pages will not come."""
    prompt_index: int = 0
    """Which of its batch's prompts `num_tokens` and `name` are about."""
    scope: str = ""
    """A digest of all that goes into the batch's keys, except the tokens."""
    max_tokens: int = 0
    """No prompt of the batch is stored beyond so many tokens, unless it is 0."""
    batch: str = ""
    """The batch's id, by which a reader releases its own promise and not another call's."""


class BatchPosition(NamedTuple):
    """Where a request stands in its API call."""

    call_id: str
    prompt_index: int = 0
    sample_index: int = 0


@dataclass(eq=False)
class PromptBatch:
    """The requests of one API call that have reached this prefill engine."""

    id: str = field(default_factory=lambda: secrets.token_hex(16))
    arrived: set[BatchPosition] = field(default_factory=set)
    num_running: int = 0
    held: set[str] = field(default_factory=set)
    """The names of the pages that are promised for its finished requests."""
    finished_at: float = inf
    """When a request of the batch last finished."""


class HoldClient(Protocol):
    """The calls that a hand-over makes to the node. `PoolIndex` describes the first and last."""

    def promise(self, name: str, runs: Sequence[PageRun], seconds: float) -> bool: ...

    def renew(self, name: str, seconds: float) -> None:
        """Give the promises of that name so long from now. One that has ended stays ended."""

    def release(self, name: str) -> None: ...


class _Strikes(NamedTuple):
    number: int = 0
    last_at: float = -inf


class DisaggScheduler:
    """One engine's, on either side."""

    def __init__(self, pool: HoldClient, timeout_s: float, clock: Callable[[], float]) -> None:
        self.pool, self.timeout_s, self.clock = pool, timeout_s, clock
        self.sender = secrets.token_hex(16)
        self._strikes: dict[str, _Strikes] = {}
        self._warned: set[tuple[object, ...]] = set()
        self._batches: dict[str, PromptBatch] = {}
        self._next_renewal = -inf
        self._num_readers: Counter[tuple[str, str]] = Counter()

    def join_batch(self, position: BatchPosition) -> PromptBatch:
        """A client may reuse a call's id, so a position that is taken starts a new batch."""
        batch = self._batches.get(position.call_id)
        if batch is None or position in batch.arrived:
            batch = self._batches[position.call_id] = PromptBatch()
        batch.arrived.add(position)
        batch.num_running += 1
        return batch

    def renew_batches(self) -> None:
        """Keep the pages of finished requests while others of their batch delay the response.

        The engine calls this in every step. A batch is remembered for as long as its pages are
        kept, since its first request can finish before its second arrives.
        """
        if (now := self.clock()) < self._next_renewal:
            return
        self._next_renewal = now + self.timeout_s / 4
        for call_id, batch in list(self._batches.items()):
            if batch.num_running:
                self.renew(batch)
            elif now > batch.finished_at + self.timeout_s:
                del self._batches[call_id]

    def renew(self, batch: PromptBatch) -> None:
        for name in batch.held:
            self.pool.renew(_promise_name(name, batch.id), self.timeout_s)

    def add_reader(self, call_id: str, promise: str) -> None:
        self._num_readers[call_id, promise] += 1

    def remove_reader(self, call_id: str, promise: str) -> None:
        """A call's requests with one prompt share a promise, which the last of them releases."""
        self._num_readers[call_id, promise] -= 1
        if not self._num_readers[call_id, promise]:
            del self._num_readers[call_id, promise]
            self.pool.release(promise)

    def is_worth_waiting(self, sender: str) -> bool:
        """Engines that share no node and no backend cannot tell, except by waiting in vain.

        After the second such wait in a row, waits are left out for a pause that keeps doubling.
        """
        number, last_at = self._strikes.get(sender, _Strikes())
        return not number or self.clock() >= last_at + ((1 << number - 1) - 1) * self.timeout_s

    def note_arrival(self, sender: str) -> None:
        self._strikes.pop(sender, None)

    def note_absence(self, sender: str, since: float) -> None:
        """Waits that overlap have one cause, and count as one."""
        number, last_at = self._strikes.get(sender, _Strikes())
        if since < last_at:
            return
        self._strikes[sender] = _Strikes(min(number + 1, _MAX_STRIKES), self.clock())
        if len(self._strikes) > _MAX_SENDERS:
            del self._strikes[next(iter(self._strikes))]
        if number == 1 and sender != _NO_SENDER:
            self.warn(
                "a prefill engine's pages have failed to come twice in a row, within "
                "handover_timeout (%gs), so few requests will wait until some do. The engines "
                "need one namespace, and one node or one backend: run `ascend-store doctor`",
                self.timeout_s,
            )

    def warn(self, text: str, *values: object) -> None:
        """Once. Users choose the values, so there is an end to it."""
        if len(self._warned) < _MAX_WARNINGS and (text, *values) not in self._warned:
            self._warned.add((text, *values))
            logger.warning(text, *values)


class PrefillTransfer:
    """The prefill engine's side of one request. Its owner ends it with `receipt` or `abort`."""

    def __init__(
        self, handovers: DisaggScheduler, position: BatchPosition, max_tokens: int
    ) -> None:
        self._handovers, self._batch = handovers, handovers.join_batch(position)
        self._receipt = TransferParams(
            handovers.sender,
            refusal=Reason.BYPASSED,
            prompt_index=position.prompt_index,
            max_tokens=max_tokens,
            batch=self._batch.id,
        )
        self._page_tokens = 1
        self._runs: list[PageCopy] = []
        self._doubt: Reason | None = None
        self._promised_at = -inf

    def start(self, inquiry: PendingLookup, num_tokens: int) -> None:
        """The request has been admitted, or admitted again, and so long a hit will be saved."""
        self._withdraw()
        chain, outage = inquiry.chain, inquiry.presence.trouble if inquiry.presence else None
        end = min(num_tokens, chain.end)
        self._receipt = self._receipt._replace(
            namespace=chain.scope.namespace.id,
            num_tokens=end,
            name=_name(chain, end),
            refusal=None,
            scope=_scope_name(chain),
        )
        self._page_tokens, self._runs = chain.spec.page_tokens, _runs(chain, end)
        self._doubt = inquiry.trouble or (outage if outage is Reason.BACKEND_DOWN else None)
        if outage is Reason.NO_BACKEND:
            self.refuse(outage)
        self._promise()

    def keep_up(self) -> None:
        """A prefill may take longer than a promise lasts."""
        if self._handovers.clock() > self._promised_at + self._handovers.timeout_s / 2:
            self._promise()

    def lose(self, reason: Reason, runs: Sequence[PageCopy]) -> None:
        """These will not be saved. A fork's pages, or a turn's, are no loss to the reader."""
        for run in runs:
            is_whole = not run.origin.is_checkpoint and not run.end % self._page_tokens
            if is_whole or run.end == self._receipt.num_tokens:
                self.refuse(reason)

    def refuse(self, reason: Reason) -> None:
        self._receipt = self._receipt._replace(refusal=self._receipt.refusal or reason)

    def receipt(self) -> TransferParams:
        """The request has ended. If it is its batch's last, the readers' time starts now."""
        self._leave_batch()
        if not self._batch.num_running:
            self._handovers.renew(self._batch)
        if self._promise():
            self._batch.held.add(self._receipt.name)
        elif self._doubt is not None:
            self.refuse(self._doubt)
        return self._receipt

    def abort(self) -> None:
        """The call will have no response, so nobody comes for the pages of its other requests."""
        self._leave_batch()
        self._withdraw()
        while self._batch.held:
            self._release(self._batch.held.pop())

    def _leave_batch(self) -> None:
        self._batch.num_running -= 1
        self._batch.finished_at = self._handovers.clock()

    def _withdraw(self) -> None:
        if self._promised_at > -inf and self._receipt.name not in self._batch.held:
            self._release(self._receipt.name)
        self._promised_at = -inf

    def _release(self, name: str) -> None:
        self._handovers.pool.release(_promise_name(name, self._batch.id))

    def _promise(self) -> bool:
        self._withdraw()
        if self._receipt.refusal is not None or not self._runs:
            return False
        if self._receipt.name in self._batch.held:
            return True  # a request with the same prompt has, and its reader may have released them
        pool, pages = self._handovers.pool, [run.pages(0) for run in self._runs]
        self._promised_at = self._handovers.clock()
        name = _promise_name(self._receipt.name, self._batch.id)
        return pool.promise(name, pages, self._handovers.timeout_s)


class DecodeWait:
    """The decode engine's side of one request, from its arrival. Its owner ends it with `close`."""

    def __init__(
        self,
        handovers: DisaggScheduler,
        position: BatchPosition,
        receipt: TransferParams | None,
        is_announced: bool,
    ) -> None:
        """A request that is not announced as handed over may have come straight to this engine."""
        self._handovers, self._receipt, self._is_announced = handovers, receipt, is_announced
        self._sender = receipt.sender if receipt else _ANY_SENDER if is_announced else _NO_SENDER
        self._has_own_receipt = (
            receipt is not None and receipt.prompt_index == position.prompt_index
        )
        self._call_id, self._batch_id = position.call_id, receipt.batch if receipt else ""
        self._name = ""
        if receipt is not None and self._has_own_receipt:
            self._read(receipt.name)
        self._since = self._progress_at = self._next_poll = handovers.clock()
        self.next_look = self._since
        """When the engine should ask again, if nothing else makes it step."""
        self._reach = 0
        self.timeout_s = handovers.timeout_s
        self.is_over = False
        self.trouble: Reason | None = None
        """Why the pages that are absent did not come."""

    def start(self, inquiry: PendingLookup) -> None:
        """The request's keys are known. It may be aborted before the engine first asks for them."""
        if not (self._has_own_receipt or self.is_over):
            self._read(_name(inquiry.chain, self._expected_hit(inquiry)))

    def goes_on(self, inquiry: PendingLookup, hit: Hit, num_local: int) -> bool:
        """Given the latest answer, whether the request is to wait for a longer hit."""
        self.is_over = self.is_over or not self._should_wait(inquiry, hit, num_local)
        return not self.is_over

    def close(self) -> None:
        """This engine has the pages, or will do without them."""
        self.is_over = True
        self._read("")

    def _read(self, name: str) -> None:
        """Become a reader of these pages, and of no others."""
        before, self._name = self._name, name
        if name:
            self._handovers.add_reader(self._call_id, _promise_name(name, self._batch_id))
        if before:
            self._handovers.remove_reader(self._call_id, _promise_name(before, self._batch_id))

    def _expected_hit(self, inquiry: PendingLookup) -> int:
        """How many of this request's tokens the prefill engine stores, if all goes well."""
        receipt, chain = self._receipt, inquiry.chain
        end = min(chain.spec.longest_hit(inquiry.num_tokens), chain.end)
        if receipt is None:
            return end
        if self._has_own_receipt and receipt.refusal is None:
            return min(end, chain.spec.align(receipt.num_tokens))
        return min(end, chain.spec.align(receipt.max_tokens or end))

    def _should_wait(self, inquiry: PendingLookup, hit: Hit, num_local: int) -> bool:
        handovers, receipt, chain = self._handovers, self._receipt, inquiry.chain
        self.start(inquiry)  # the lookup may have learnt of a later epoch, and so of other keys
        end = self._expected_hit(inquiry)
        if hit.position >= end:
            if end > num_local:
                handovers.note_arrival(self._sender)
            return False
        if inquiry.trouble or (receipt is not None and self._is_in_vain(receipt, chain)):
            return False
        if hit.reach > self._reach:
            self._reach, self._progress_at = hit.reach, inquiry.found_at
        outage = inquiry.presence.trouble if inquiry.presence else None
        is_cut_off = outage in (Reason.BACKEND_DOWN, Reason.NO_BACKEND)
        deadline = self._since + self.timeout_s
        if is_cut_off or not self._is_announced:
            deadline = min(deadline, self._progress_at + BRIEF_S)
        # The engine may not have asked for a while, so it takes an answer from after the deadline.
        if (is_late := inquiry.found_at >= deadline) and not is_cut_off:
            handovers.note_absence(self._sender, self._since)
        if is_late or not handovers.is_worth_waiting(self._sender):
            self.trouble = Reason.HANDOVER_LATE if self._is_announced else None
            return False
        if (now := handovers.clock()) >= self._next_poll and not inquiry.is_asking:
            inquiry.poll(now)
            pause_s = min(max((now - self._since) * _POLL_SHARE, _MIN_POLL_S), _MAX_POLL_S)
            self._next_poll = min(now + pause_s, deadline)
        self.next_look = self._next_poll
        if inquiry.is_asking:  # the answer is nearly always there by the next step
            self.next_look = now + min(now - inquiry.asked_at, _MAX_POLL_S)
        return True

    def _is_in_vain(self, receipt: TransferParams, chain: HashChain) -> bool:
        warn, own = self._handovers.warn, chain.scope.namespace.id
        if receipt.refusal is not None:
            self.trouble = Reason.HANDOVER_REFUSED
            warn("a prefill engine could not hand a request over: %s", receipt.refusal)
        elif receipt.namespace != own:
            self.trouble = Reason.OTHER_NAMESPACE
            warn(
                "no request can be handed over from namespace %s to this engine's, which is %s. "
                "`ascend-store doctor` tells how they differ",
                receipt.namespace,
                own,
            )
        elif self._has_other_keys(receipt, chain):
            warn(
                "a prefill engine has stored a request under other keys than this engine has for "
                "it. Their tokens or adapters differ, this cache needs the same TP size on both, "
                "or the namespace has just been invalidated"
            )
        else:
            return False
        return True

    def _has_other_keys(self, receipt: TransferParams, chain: HashChain) -> bool:
        if self._has_own_receipt:
            return receipt.name != _name(chain, receipt.num_tokens)
        return bool(receipt.scope) and receipt.scope != _scope_name(chain)


def _scope_name(chain: HashChain) -> str:
    return digest(chain.scope.prefix.hex())


def _name(chain: HashChain, end: int) -> str:
    """Both sides can work it out, so a reader that has no receipt can still release the pages."""
    step = chain.spec.alignment
    key = chain.keys(chain.scope.prefix, end - step, end, step) if step <= end <= chain.end else b""
    return digest(key.hex()) if key else ""


def _promise_name(name: str, batch_id: str) -> str:
    """A reader with no receipt names no batch, and so releases the oldest promise of its pages."""
    return f"prompt/{name}{HOLDER_MARK}{batch_id}" if batch_id else f"prompt/{name}"


def _runs(chain: HashChain, end: int) -> list[PageCopy]:
    """The pages of a hit of that length, as this engine writes them."""

    def table(_: int, start: int, stop: int) -> list[int]:
        return [0] * (stop - start)

    spec, whole = chain.spec, end - end % chain.spec.page_tokens
    spans = [(0, whole), (whole, end)] if spec.has_prefix else []
    runs = [chain.prefix_run(start, stop, table) for start, stop in spans if start < stop]
    return [*runs, chain.checkpoint_run(end, table)] if spec.needs_checkpoint(end) else runs
