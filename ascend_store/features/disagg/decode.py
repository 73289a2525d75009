"""The decode side of a transfer: it repeats a request's lookup until the pages have arrived."""

from ascend_store.core.hit_rule import Hit
from ascend_store.core.keys import HashChain
from ascend_store.core.reasons import Reason
from ascend_store.features.disagg.params import (
    BatchPosition,
    TransferParams,
    hold_name,
    pages_name,
    scope_digest,
)
from ascend_store.features.disagg.scheduler import ANY_SENDER, NO_SENDER, DisaggScheduler
from ascend_store.scheduler.pending_lookup import PendingLookup
from ascend_store.scheduler.transfer import TransferReceiver

SHORT_WAIT_S = 0.25
"""How long a decode engine waits for a request's next page when it is doubtful that any will come:
the request is not marked as coming from a prefill engine, or the backend is down or not configured.
"""
_MIN_POLL_S, _MAX_POLL_S = 0.002, 0.05
_POLL_SHARE = 1 / 8
"""A decode engine that waits for a request's pages repeats its lookup after this fraction of the
time that it has waited so far, but within `_MIN_POLL_S` to `_MAX_POLL_S`. This keeps the delay that
polling adds small relative to the wait.
"""


class DecodeWait(TransferReceiver):
    """The decode engine's side of one request's transfer. Call `close` to end it."""

    def __init__(
        self,
        disagg: DisaggScheduler,
        position: BatchPosition,
        params: TransferParams | None,
        is_announced: bool,
    ) -> None:
        """Begin to wait for one request's pages. `params` are those that the prefill engine sent
        with the request, if any. `is_announced` means that the request is marked as coming from a
        prefill engine.

        A request without that mark may never have been prefilled, so it stops waiting as soon as no
        new page has arrived for `SHORT_WAIT_S`.
        """
        self._disagg, self._params, self._is_announced = disagg, params, is_announced
        if params is not None:
            self._sender = params.sender
        else:
            self._sender = ANY_SENDER if is_announced else NO_SENDER
        self._has_own_params = params is not None and params.prompt_index == position.prompt_index
        """Whether `params` describe this prompt, and not another prompt of the same API call."""
        self._call_id, self._batch_id = position.call_id, params.batch if params else ""
        self._name = ""
        """Identifies the held pages that this request is waiting to read, as `pages_name` returns
        it. It is empty if there are none. Their hold is released when no request is waiting for
        them any more.
        """
        if params is not None and self._has_own_params:
            self._register_as_reader(params.name)
        self._started_at = self._progress_at = self._next_poll = disagg.clock()
        self.wake_at = self._started_at
        """When an otherwise idle engine should run a step, to check on this request again."""
        self._reach = 0
        self.timeout_s = disagg.timeout_s
        self.is_over = False

    def start(self, lookup: PendingLookup) -> None:
        """Register this request as waiting for its held pages, as soon as its keys are known. If
        the request is then aborted before it is scheduled, `close` still releases the prefill
        engine's hold on them.
        """
        if not (self._has_own_params or self.is_over):
            self._register_as_reader(pages_name(lookup.chain, self._expected_hit(lookup)))

    def keeps_waiting(self, lookup: PendingLookup, hit: Hit, num_local: int) -> bool:
        self.is_over = self.is_over or not self._should_wait(lookup, hit, num_local)
        return not self.is_over

    def close(self) -> None:
        self.is_over = True
        self._register_as_reader("")

    def _register_as_reader(self, name: str) -> None:
        """Record that this request waits to read the held pages called `name`, or no pages if
        `name` is empty. If it was waiting for other pages, it stops counting as their reader, and
        their hold is released if no other request of the API call is waiting for them.
        """
        previous, self._name = self._name, name
        if name:
            self._disagg.add_reader(self._call_id, hold_name(name, self._batch_id))
        if previous:
            self._disagg.remove_reader(self._call_id, hold_name(previous, self._batch_id))

    def _expected_hit(self, lookup: PendingLookup) -> int:
        """Return the length, in tokens, that this request's hit will have once the prefill engine's
        pages have all arrived. The wait ends when a lookup finds that many.
        """
        params, chain = self._params, lookup.chain
        end = min(chain.spec.longest_hit(lookup.num_tokens), chain.end)
        if params is None:
            return end
        if self._has_own_params and params.refusal is None:
            return min(end, chain.spec.align(params.num_tokens))
        return min(end, chain.spec.align(params.max_tokens or end))

    def _should_wait(self, lookup: PendingLookup, hit: Hit, num_local: int) -> bool:
        """Return whether the request should keep waiting for more pages from its prefill engine,
        given that its latest lookup found `hit`. If so, repeat the lookup when the next poll is
        due.
        """
        disagg, params, chain = self._disagg, self._params, lookup.chain
        self.start(lookup)  # The keys change if the lookup has learned of a later epoch.
        end = self._expected_hit(lookup)
        if hit.position >= end:
            if end > num_local:
                disagg.on_pages_arrived(self._sender)
            return False
        if lookup.error or (params is not None and self._is_transfer_impossible(params, chain)):
            return False
        if hit.reach > self._reach:
            self._reach, self._progress_at = hit.reach, lookup.result_asked_at
        lookup_error = lookup.result.error if lookup.result else None
        is_backend_unavailable = lookup_error in (Reason.BACKEND_DOWN, Reason.NO_BACKEND)
        deadline = self._started_at + self.timeout_s
        if is_backend_unavailable or not self._is_announced:
            deadline = min(deadline, self._progress_at + SHORT_WAIT_S)
        # The last result may be old, so only a lookup sent after the deadline ends the wait.
        is_late = lookup.result_asked_at >= deadline
        if is_late and not is_backend_unavailable:
            disagg.on_wait_timed_out(self._sender, self._started_at)
        if is_late or disagg.is_backing_off(self._sender):
            self.miss_reason = Reason.HANDOVER_LATE if self._is_announced else None
            return False
        if (now := disagg.clock()) >= self._next_poll and not lookup.is_in_flight:
            lookup.repeat(now)
            interval_s = min(max((now - self._started_at) * _POLL_SHARE, _MIN_POLL_S), _MAX_POLL_S)
            self._next_poll = min(now + interval_s, deadline)
        self.wake_at = self._next_poll
        if lookup.is_in_flight:  # The reply nearly always arrives before the next step.
            self.wake_at = now + min(now - lookup.asked_at, _MAX_POLL_S)
        return True

    def _is_transfer_impossible(self, params: TransferParams, chain: HashChain) -> bool:
        """Return whether the prefill engine's `params` show that its pages will never hit here,
        because it could not store them or stored them under other keys. If so, log why, and set
        `miss_reason` where one applies.
        """
        warn, own = self._disagg.warn, chain.scope.namespace.id
        if params.refusal is not None:
            self.miss_reason = Reason.HANDOVER_REFUSED
            warn("a prefill engine could not transfer a request: %s", params.refusal)
        elif params.namespace != own:
            self.miss_reason = Reason.OTHER_NAMESPACE
            warn(
                "no request can be transferred from namespace %s to this engine's, which is %s. "
                "`ascend-store doctor` shows how they differ",
                params.namespace,
                own,
            )
        elif self._has_other_keys(params, chain):
            warn(
                "a prefill engine has stored a request under other keys than this engine computes. "
                "Either their tokens or adapters differ, or this KV cache needs the same TP size "
                "on both engines, or the namespace has just been invalidated"
            )
        else:
            return False
        return True

    def _has_other_keys(self, params: TransferParams, chain: HashChain) -> bool:
        if self._has_own_params:
            return params.name != pages_name(chain, params.num_tokens)
        return bool(params.scope) and params.scope != scope_digest(chain)
