"""What later schedulers do for a connector, added to that of vLLM 0.23."""

from typing import Any

from ascend_store.engines.patching import Call, Patcher
from ascend_store.engines.vllm.versions.newest import SchedulerSide


class Vllm023Scheduling:
    def __init__(
        self, scheduler: Any, connector: SchedulerSide, patcher: Patcher, is_only_connector: bool
    ) -> None:
        self._scheduler, self._connector = scheduler, connector
        patcher.wrap(scheduler, "Scheduler.has_finished_requests", self._keep_stepping)
        patcher.wrap(scheduler, "Scheduler.schedule", self._schedule)
        patcher.wrap(
            scheduler, "Scheduler._select_waiting_queue_for_scheduling", self._select_queue
        )
        patcher.wrap(scheduler, "Scheduler.update_from_output", self._update)
        # vllm-ascend never preempts on a producer, for the sake of point-to-point connectors.
        # One that decodes in a full cache then waits for ever.
        if is_only_connector and getattr(scheduler, "_disable_preemption", False):
            patcher.assign(scheduler, "Scheduler._disable_preemption", False)

    def _keep_stepping(self, call: Call, *args: object, **kwargs: object) -> bool:
        """An idle engine would otherwise leave its last saves unsent, and their blocks held."""
        return call(*args, **kwargs) or self._connector.store.jobs.num_held_blocks > 0

    def _schedule(self, call: Call, *args: object, **kwargs: object) -> object:
        """vLLM stops at the first request that lacks room, though a loaded one behind it has the
        blocks that it waits for. So those without blocks go back to the ordinary queue.
        """
        scheduler = self._scheduler
        if self._connector.loaded and (
            empty := [
                request
                for request in scheduler.skipped_waiting
                if request.status.name in ("WAITING", "PREEMPTED")
                and not request.num_computed_tokens
            ]
        ):
            scheduler.skipped_waiting.remove_requests(empty)
            for request in reversed(empty):
                scheduler.waiting.prepend_request(request)
        step = self._connector.run_schedule(call, *args, **kwargs)
        # vllm-ascend's recompute scheduler hands these back to the proxy, and tells no connector.
        for dropped in getattr(step, "recomputed_reqs", None) or ():
            self._connector.on_request_dropped(dropped.request_id)
        return step

    def _select_queue(self, call: Call, *args: object, **kwargs: object) -> object:
        """The same holds for a request of higher priority."""
        return (self._connector.loaded and self._scheduler.skipped_waiting) or call(*args, **kwargs)

    def _update(self, call: Call, *args: object, **kwargs: object) -> object:
        outputs = call(*args, **kwargs)
        self._undo_failed_loads(outputs)
        for batch in outputs.values():
            if batch.outputs and batch.scheduler_stats is not None:  # `LLM` would drop the rest
                self._add_counts(batch.scheduler_stats)
        return outputs

    def _undo_failed_loads(self, outputs: dict[int, Any]) -> None:
        """A worker could only name the blocks that failed, and vLLM would go on from the first of
        them, even where the window before it was never loaded.
        """
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
        from vllm.v1.request import RequestStatus

        scheduler = self._scheduler
        for request_id in list(scheduler.finished_recving_kv_req_ids):
            request = scheduler.requests[request_id]
            if request not in self._connector.loaded or not self._connector.store.load_failed(
                request_id
            ):
                continue
            if not self._connector.store.reserve_hits:
                request.num_computed_tokens = 0
                scheduler.failed_recving_kv_req_ids.add(request_id)
            else:
                scheduler.finish_requests(request_id, RequestStatus.FINISHED_ERROR)
                last = EngineCoreOutput(request_id, [], finish_reason=request.get_finished_reason())
                outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(last)

    def _add_counts(self, stats: Any) -> None:
        """vLLM asks the scheduler's side for them only when the workers have sent some."""
        if not self._scheduler.has_unfinished_requests():
            self._connector.make_counts_due()
        if stats.kv_connector_stats or not (
            ours := self._scheduler.connector.get_kv_connector_stats()
        ):
            return
        # In one process, the metrics fail on a MultiConnector's unless they look as if decoded.
        stats.kv_connector_stats = {
            name: value if isinstance(value, int) else {"data": value.data}
            for name, value in ours.data.items()
        }
