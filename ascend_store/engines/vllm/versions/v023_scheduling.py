"""Adds to vLLM 0.23's scheduler the connector support that later releases have built in."""

from typing import Any

from ascend_store.engines.patching import Call, Patcher
from ascend_store.engines.vllm.versions.newest import SchedulerSide


class Vllm023Scheduling:
    """Wraps four methods of the scheduler. In each wrapper, `call` is vLLM's original method."""

    def __init__(
        self, scheduler: Any, connector: SchedulerSide, patcher: Patcher, is_only_connector: bool
    ) -> None:
        self._scheduler, self._connector = scheduler, connector
        patcher.wrap(scheduler, "Scheduler.has_finished_requests", self._has_finished_requests)
        patcher.wrap(scheduler, "Scheduler.schedule", self._schedule)
        patcher.wrap(
            scheduler, "Scheduler._select_waiting_queue_for_scheduling", self._select_queue
        )
        patcher.wrap(scheduler, "Scheduler.update_from_output", self._update_from_output)
        # vllm-ascend never preempts on a producer, for the sake of point-to-point connectors.
        # One that decodes in a full cache then waits for ever.
        if is_only_connector and getattr(scheduler, "_disable_preemption", False):
            patcher.assign(scheduler, "Scheduler._disable_preemption", False)

    def _has_finished_requests(self, call: Call, *args: object, **kwargs: object) -> bool:
        """Wrap vLLM's `has_finished_requests` so that it is also True while saves reference blocks.

        That keeps the engine stepping. An idle engine would otherwise never send its last saves,
        nor free their blocks.
        """
        return call(*args, **kwargs) or self._connector.store.jobs.num_referenced_blocks > 0

    def _schedule(self, call: Call, *args: object, **kwargs: object) -> object:
        """Move the requests that hold no blocks from vLLM's `skipped_waiting` queue back to its
        `waiting` queue, and then run vLLM's `schedule`.

        vLLM stops at the first request for which it cannot allocate blocks. Without the move, it
        would deadlock if a request further back in `skipped_waiting`, already loaded from the pool,
        held the blocks that the first one waits for.
        """
        scheduler = self._scheduler
        if self._connector.loaded and (
            without_blocks := [
                request
                for request in scheduler.skipped_waiting
                if request.status.name in ("WAITING", "PREEMPTED")
                and not request.num_computed_tokens
            ]
        ):
            scheduler.skipped_waiting.remove_requests(without_blocks)
            for request in reversed(without_blocks):
                scheduler.waiting.prepend_request(request)
        step = self._connector.run_schedule(call, *args, **kwargs)
        # vllm-ascend's recompute scheduler returns these requests to the proxy without notifying
        # the connector.
        for dropped in getattr(step, "recomputed_reqs", None) or ():
            self._connector.on_request_dropped(dropped.request_id)
        return step

    def _select_queue(self, call: Call, *args: object, **kwargs: object) -> object:
        """Choose the waiting queue from which vLLM schedules next.

        While some request has been loaded and has not run, prefer `skipped_waiting`, where such
        requests wait. Otherwise a request ahead of them could wait for their blocks for ever.
        """
        return (self._connector.loaded and self._scheduler.skipped_waiting) or call(*args, **kwargs)

    def _update_from_output(self, call: Call, *args: object, **kwargs: object) -> object:
        """Run vLLM's method, then handle failed loads and add the connector's counters."""
        outputs = self._connector.run_update(call, *args, **kwargs)
        self._undo_failed_loads(outputs)
        for batch in outputs.values():
            # `LLM` discards the stats of a batch without outputs.
            if batch.outputs and batch.scheduler_stats is not None:
                self._add_counts(batch.scheduler_stats)
        return outputs

    def _undo_failed_loads(self, outputs: dict[int, Any]) -> None:
        """Make each request whose load from the pool failed start again from its first token. If
        the engine is set to fail such requests, finish it with an error in `outputs` instead.

        vLLM 0.23's own recovery is not safe here. A worker can only report the blocks that failed,
        and vLLM resumes at the first of them, even if the sliding window before it was never
        loaded.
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
                final_output = EngineCoreOutput(
                    request_id, [], finish_reason=request.get_finished_reason()
                )
                outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(
                    final_output
                )

    def _add_counts(self, stats: Any) -> None:
        """Add the counters of the connector's scheduler side to a step's stats. vLLM 0.23 collects
        them only in steps in which the workers sent stats too.
        """
        if not self._scheduler.has_unfinished_requests():
            self._connector.make_counts_due()
        if stats.kv_connector_stats or not (
            connector_stats := self._scheduler.connector.get_kv_connector_stats()
        ):
            return
        # In an in-process engine, vLLM's metrics fail on a MultiConnector's stats unless those have
        # the form that deserialisation gives them.
        stats.kv_connector_stats = {
            name: value if isinstance(value, int) else {"data": value.data}
            for name, value in connector_stats.data.items()
        }
