"""Reports the length and the finish reason of each answer to the node, for its eviction policy."""

from collections.abc import Callable
from typing import Any

from ascend_store.engines.patching import Call
from ascend_store.engines.tool_calls import ToolCallDetector
from ascend_store.protocol.answers import Answer, FinishReason

ReportAnswer = Callable[[str, Answer], None]
"""Queues an answer for the node. Its first argument is the request's id."""

_FINISH_REASONS = {"stop": FinishReason.STOP, "length": FinishReason.LENGTH}


class SglangAnswerReporter:
    """Reports one scheduler's answers. `SchedulerHooks` installs `around_result`."""

    def __init__(self, tokenizer: Any, report: ReportAnswer) -> None:
        self._detector, self._report = ToolCallDetector(tokenizer), report

    def around_result(self, process: Call, batch: Any, *args: object, **kwargs: object) -> Any:
        """Run SGLang's `process_batch_result`, and report the requests that it has finished."""
        # With overlap scheduling, a finished request is still in the next batch.
        running = [req for req in batch.reqs if req.finished_reason is None]
        result = process(batch, *args, **kwargs)
        for req in running:
            if req.finished_reason is not None and not req.skip_radix_cache_insert:
                name = req.finished_reason.to_json()["type"]
                finish_reason = _FINISH_REASONS.get(name, FinishReason.ABORT)
                self._report(req.rid, self._detector.answer(req.output_ids, finish_reason))
        return result
