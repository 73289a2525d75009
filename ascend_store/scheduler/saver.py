"""Carries out one request's plan of saves."""

from collections.abc import Callable

from ascend_store.core.reasons import Reason
from ascend_store.features.disagg.scheduler import PrefillTransfer
from ascend_store.scheduler.job_tracker import JobTracker, OnSaved, Release
from ascend_store.scheduler.save_plan import SavePlan


class RequestSaver:
    """It makes the jobs, and holds the blocks that a turn's end may need until `release`."""

    __slots__ = ("_cataloguing", "_ledger", "_offer", "_release", "_request_id", "plan")

    def __init__(
        self,
        request_id: str,
        plan: SavePlan,
        ledger: JobTracker,
        offer: PrefillTransfer | None,
        cataloguing: Callable[[], OnSaved | None],
    ) -> None:
        """What is offered to another engine is never shed, since that engine waits for it."""
        self._request_id, self.plan, self._ledger = request_id, plan, ledger
        self._offer, self._cataloguing = offer, cataloguing
        self._release: Release | None = None

    def save_due(self) -> None:
        """After `plan.advance` has said that something is."""
        self._save(may_put_off=True)
        if (keep := self.plan.blocks_to_keep()) != self.plan.kept:
            release = self._ledger.blocks.hold(list(keep.values()))
            self.release()
            self.plan.kept, self._release = keep, release

    def end_turn(self, num_tokens: int) -> None:
        self.plan.end_turn(num_tokens)
        self._save(may_put_off=False)

    def abandon(self, reason: Reason) -> None:
        self._ledger.reports.drop(reason, self.plan.unsaved_keys())
        if self._offer is not None:
            self._offer.refuse(reason)

    def release(self) -> None:
        if self._release is not None:
            self._release()
            self.plan.kept, self._release = {}, None

    def _save(self, may_put_off: bool) -> None:
        shed, on_lost = self._ledger.backlogged, None
        if self._offer is not None:
            self._offer.keep_up()
            shed, on_lost = False, self._offer.lose
        # Prefix pages stay in the request's table, so they can wait for the backlog to clear.
        pages = None if shed and may_put_off else self.plan.take_pages()
        parts = [[pages] if pages else [], *self.plan.take_points()]
        self._ledger.save(self._request_id, parts, shed, self._cataloguing(), on_lost)
