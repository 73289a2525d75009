"""The prefill engine's side of a P/D transfer: it asks the node to hold a request's pages until the
decode engine has read them.
"""

from collections.abc import Sequence
from math import inf

from ascend_store.core.hit_rule import pages_for
from ascend_store.core.jobs import PageCopy
from ascend_store.core.keys import placeholder_blocks
from ascend_store.core.reasons import Reason
from ascend_store.features.disagg.params import (
    BatchPosition,
    TransferParams,
    hold_name,
    pages_name,
    scope_digest,
)
from ascend_store.features.disagg.scheduler import DisaggScheduler
from ascend_store.scheduler.pending_lookup import PendingLookup
from ascend_store.scheduler.transfer import TransferSender


class PrefillTransfer(TransferSender):
    """The prefill engine's side of one request's P/D transfer, which has the node hold the
    request's pages for the decode engine. Call `transfer_params` when the request finishes, or
    `abort` if it is aborted.
    """

    def __init__(self, disagg: DisaggScheduler, position: BatchPosition, max_tokens: int) -> None:
        self._disagg, self._batch = disagg, disagg.join_batch(position)
        self._params = TransferParams(
            sender=disagg.sender,
            refusal=Reason.BYPASSED,
            prompt_index=position.prompt_index,
            max_tokens=max_tokens,
            batch=self._batch.id,
        )
        self._page_tokens = 1
        self._runs: list[PageCopy] = []
        self._pool_error: Reason | None = None
        self._held_at = -inf

    def start(self, lookup: PendingLookup, num_tokens: int) -> None:
        self._release_own_hold()
        chain, lookup_error = lookup.chain, lookup.result.error if lookup.result else None
        end = min(num_tokens, chain.end)
        self._params = self._params._replace(
            namespace=chain.scope.namespace.id,
            num_tokens=end,
            name=pages_name(chain, end),
            refusal=None,
            scope=scope_digest(chain),
        )
        self._page_tokens = chain.spec.page_tokens
        spans = pages_for(chain.spec, end)
        self._runs = [chain.span_copy(span, placeholder_blocks) for span in spans]
        self._pool_error = lookup.error or (
            lookup_error if lookup_error is Reason.BACKEND_DOWN else None
        )
        if lookup_error is Reason.NO_BACKEND:
            self.refuse(lookup_error)
        self._hold()

    def on_save(self) -> None:
        """Replace the node's hold on this request's pages with a new one if half of its TTL has
        passed, because a long prefill may outlast the TTL. This is called whenever the request
        saves pages.
        """
        if self._disagg.clock() > self._held_at + self._disagg.timeout_s / 2:
            self._hold()

    def on_save_dropped(self, reason: Reason, runs: Sequence[PageCopy]) -> None:
        """Handle a save of this request that was dropped. If the decode engine needs any of the
        pages in `runs`, mark the transfer as refused for `reason`, so that it does not wait for
        them.

        The decode engine needs every full page, and the short page and checkpoint at the transfer's
        end. It does not need those of an earlier resume point.
        """
        for run in runs:
            is_full_page = not run.owner.is_checkpoint and not run.end % self._page_tokens
            if is_full_page or run.end == self._params.num_tokens:
                self.refuse(reason)

    def refuse(self, reason: Reason) -> None:
        self._params = self._params._replace(refusal=self._params.refusal or reason)

    def transfer_params(self) -> TransferParams:
        """End the request's prefill, and return the parameters that its response carries to the
        decode engine.

        If this is the last running request of its API call, the holds on the pages of all that
        call's requests are renewed.
        """
        self._leave_batch()
        if not self._batch.num_running:
            self._disagg.renew(self._batch)
        if self._hold():
            self._batch.held.add(self._params.name)
        elif self._pool_error is not None:
            self.refuse(self._pool_error)
        return self._params

    def abort(self) -> None:
        """End an aborted request. Release the holds on its pages and on those of its API call's
        finished requests, since the call will have no response and no decode engine will read them.
        """
        self._leave_batch()
        self._release_own_hold()
        while self._batch.held:
            self._release(self._batch.held.pop())

    def _leave_batch(self) -> None:
        self._batch.num_running -= 1
        self._batch.finished_at = self._disagg.clock()

    def _release_own_hold(self) -> None:
        if self._held_at > -inf and self._params.name not in self._batch.held:
            self._release(self._params.name)
        self._held_at = -inf

    def _release(self, name: str) -> None:
        self._disagg.pool.release_hold(hold_name(name, self._batch.id))

    def _hold(self) -> bool:
        """Release this request's hold on its pages, if it has one, and ask the node for a new one
        with a full TTL. Return whether the pages are held. They are not if the transfer was refused
        or has no pages.
        """
        self._release_own_hold()
        if self._params.refusal is not None or not self._runs:
            return False
        if self._params.name in self._batch.held:
            # Another request of this API call has the same prompt, and has made the hold. Make no
            # new one, since the decode engine may already have released it.
            return True
        pool, pages = self._disagg.pool, [run.pages(0) for run in self._runs]
        self._held_at = self._disagg.clock()
        name = hold_name(self._params.name, self._batch.id)
        return pool.create_hold(name, pages, self._disagg.timeout_s)
