"""Hands a request from a prefill engine to a decode engine, in the pool's ordinary pages.

The first makes an `Offer`, whose `Receipt` travels with the request. The second `Wait`s for it.
"""

import logging
import secrets
from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from ascend_store.core.chain import Chain
from ascend_store.core.hit_rule import Hit
from ascend_store.core.jobs import Run
from ascend_store.core.namespace import digest
from ascend_store.core.pool import PoolIndex
from ascend_store.core.reasons import Reason
from ascend_store.scheduler.inquiry import Inquiry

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


class Receipt(NamedTuple):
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


class _Strikes(NamedTuple):
    number: int = 0
    last_at: float = -inf


class Handovers:
    """One engine's, on either side."""

    def __init__(self, pool: PoolIndex, timeout_s: float, clock: Callable[[], float]) -> None:
        self.pool, self.timeout_s, self.clock = pool, timeout_s, clock
        self.sender = secrets.token_hex(16)
        self._strikes: dict[str, _Strikes] = {}
        self._warned: set[tuple[object, ...]] = set()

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


class Offer:
    """The prefill engine's side of one request. Its owner ends it with `receipt` or `withdraw`."""

    def __init__(self, handovers: Handovers) -> None:
        self._handovers = handovers
        self._receipt = Receipt(handovers.sender, refusal=Reason.BYPASSED)
        self._page_tokens = 1
        self._runs: list[Run] = []
        self._doubt: Reason | None = None
        self._promised_at = -inf

    def start(self, inquiry: Inquiry, num_tokens: int) -> None:
        """The request has been admitted, or admitted again, and so long a hit will be saved."""
        self.withdraw()
        chain, outage = inquiry.chain, inquiry.presence.trouble if inquiry.presence else None
        end = min(num_tokens, chain.end)
        self._receipt = Receipt(
            self._handovers.sender, chain.scope.namespace.id, end, _name(chain, end)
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

    def lose(self, reason: Reason, runs: Sequence[Run]) -> None:
        """These will not be saved. A fork's pages, or a turn's, are no loss to the reader."""
        for run in runs:
            is_whole = not run.origin.is_checkpoint and not run.end % self._page_tokens
            if is_whole or run.end == self._receipt.num_tokens:
                self.refuse(reason)

    def refuse(self, reason: Reason) -> None:
        self._receipt = self._receipt._replace(refusal=self._receipt.refusal or reason)

    def receipt(self) -> Receipt:
        """The request has ended. The reader's time starts now."""
        if not self._promise() and self._doubt is not None:
            self.refuse(self._doubt)
        return self._receipt

    def withdraw(self) -> None:
        if self._promised_at > -inf:
            self._promised_at = -inf
            _release(self._handovers.pool, self._receipt.name)

    def _promise(self) -> bool:
        self.withdraw()
        if self._receipt.refusal is not None or not self._runs:
            return False
        pool, pages = self._handovers.pool, [run.pages(0) for run in self._runs]
        self._promised_at = self._handovers.clock()
        return pool.promise(_promise_name(self._receipt.name), pages, self._handovers.timeout_s)


class Wait:
    """The decode engine's side of one request, from its arrival. Its owner ends it with `close`."""

    def __init__(self, handovers: Handovers, receipt: Receipt | None, is_announced: bool) -> None:
        """A request that is not announced as handed over may have come straight to this engine."""
        self._handovers, self._receipt, self._is_announced = handovers, receipt, is_announced
        self._sender = receipt.sender if receipt else _ANY_SENDER if is_announced else _NO_SENDER
        self._name = receipt.name if receipt else ""
        self._since = self._progress_at = self._next_poll = handovers.clock()
        self.next_look = self._since
        """When the engine should ask again, if nothing else makes it step."""
        self._reach = 0
        self.timeout_s = handovers.timeout_s
        self.is_over = False
        self.trouble: Reason | None = None
        """Why the pages that are absent did not come."""

    def goes_on(self, inquiry: Inquiry, hit: Hit, num_local: int) -> bool:
        """Given the latest answer, whether the request is to wait for a longer hit."""
        self.is_over = self.is_over or not self._should_wait(inquiry, hit, num_local)
        return not self.is_over

    def close(self) -> None:
        """This engine has the pages, or will do without them."""
        name, self._name, self.is_over = self._name, "", True
        if name:
            _release(self._handovers.pool, name)

    def _should_wait(self, inquiry: Inquiry, hit: Hit, num_local: int) -> bool:
        handovers, receipt, chain = self._handovers, self._receipt, inquiry.chain
        end = min(chain.spec.longest_hit(inquiry.num_tokens), chain.end)
        if receipt is None:
            self._name = self._name or _name(chain, end)
        elif receipt.refusal is None:
            end = min(end, chain.spec.align(receipt.num_tokens))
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

    def _is_in_vain(self, receipt: Receipt, chain: Chain) -> bool:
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
        elif receipt.name != _name(chain, receipt.num_tokens):
            warn(
                "a prefill engine has stored a request under other keys than this engine has for "
                "it. Their tokens or adapters differ, this cache needs the same TP size on both, "
                "or the namespace has just been invalidated"
            )
        else:
            return False
        return True


def _name(chain: Chain, end: int) -> str:
    """Both sides can work it out, so a reader that has no receipt can still release the pages."""
    step = chain.spec.alignment
    key = chain.keys(chain.scope.prefix, end - step, end, step) if step <= end <= chain.end else b""
    return digest(key.hex()) if key else ""


def _promise_name(name: str) -> str:
    return f"prompt/{name}"


def _release(pool: PoolIndex, name: str) -> None:
    pool.release(_promise_name(name))


def _runs(chain: Chain, end: int) -> list[Run]:
    """The pages of a hit of that length, as this engine writes them."""

    def table(_: int, start: int, stop: int) -> list[int]:
        return [0] * (stop - start)

    spec, whole = chain.spec, end - end % chain.spec.page_tokens
    spans = [(0, whole), (whole, end)] if spec.has_prefix else []
    runs = [chain.prefix_run(start, stop, table) for start, stop in spans if start < stop]
    return [*runs, chain.checkpoint_run(end, table)] if spec.needs_checkpoint(end) else runs
