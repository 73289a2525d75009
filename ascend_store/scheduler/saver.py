"""Turns one request's `SavePlan` into save jobs."""

from collections.abc import Callable

from ascend_store.core.reasons import Reason
from ascend_store.scheduler.job_tracker import JobTracker, OnSaved, Release
from ascend_store.scheduler.save_plan import SavePlan
from ascend_store.scheduler.transfer import TransferSender


class RequestSaver:
    """Starts one request's save jobs. It also references the sliding-window and Mamba blocks that
    the checkpoint at the request's end may need, so that the engine does not free them.
    """

    __slots__ = ("_jobs", "_make_on_saved", "_request_id", "_sender", "_unref_blocks", "plan")

    def __init__(
        self,
        request_id: str,
        plan: SavePlan,
        jobs: JobTracker,
        sender: TransferSender | None,
        make_on_saved: Callable[[], OnSaved | None],
    ) -> None:
        """Create the saver. `make_on_saved` is called when each job starts, and returns the
        callback to run if that job succeeds, or None.
        """
        self.plan = plan
        self._request_id = request_id
        self._jobs = jobs
        self._sender = sender
        self._make_on_saved = make_on_saved
        self._unref_blocks: Release | None = None

    def save_due(self) -> None:
        """Start the saves that are due. Call this when `plan.advance` has returned True."""
        self._save(may_postpone=True)
        if (at_risk := self.plan.blocks_at_risk()) != self.plan.referenced_blocks:
            unref = self._jobs.blocks.ref(list(at_risk.values()))
            self.release()
            self.plan.referenced_blocks, self._unref_blocks = at_risk, unref

    def end_turn(self, num_tokens: int) -> None:
        """Start the last saves of a request that has ended with `num_tokens` tokens."""
        self.plan.end_turn(num_tokens)
        self._save(may_postpone=False)

    def abandon(self, reason: Reason) -> None:
        """Report the pages that will not be saved, to the node and to any decode engine."""
        self._jobs.stats.record_dropped_save(reason, self.plan.unsaved_keys())
        if self._sender is not None:
            self._sender.refuse(reason)

    def release(self) -> None:
        """Unreference the blocks that were referenced for the checkpoint at the request's end."""
        if self._unref_blocks is not None:
            self._unref_blocks()
            self.plan.referenced_blocks, self._unref_blocks = {}, None

    def _save(self, may_postpone: bool) -> None:
        shed, on_dropped = self._jobs.backlogged, None
        if self._sender is not None:
            self._sender.on_save()
            shed, on_dropped = False, self._sender.on_save_dropped
        # Prefix pages stay in the request's block table, so they can wait for the backlog to clear.
        pages = None if shed and may_postpone else self.plan.take_pages()
        parts = [[pages] if pages else [], *self.plan.take_points()]
        self._jobs.save(self._request_id, parts, shed, self._make_on_saved(), on_dropped)
