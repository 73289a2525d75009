"""Reports the length and the finish reason of each answer to the node, for its eviction policy."""

import time
from typing import TYPE_CHECKING, Any

from ascend_store.engines.tool_calls import ToolCallDetector
from ascend_store.protocol.answers import FinishReason
from ascend_store.scheduler.stats_reporter import StatsReporter

if TYPE_CHECKING:
    from vllm.v1.request import Request

_FINISH_REASONS = {
    "FINISHED_STOPPED": FinishReason.STOP,
    "FINISHED_LENGTH_CAPPED": FinishReason.LENGTH,
    "FINISHED_REPETITION": FinishReason.LENGTH,
}
"""The finish reasons by the names of vLLM's `RequestStatus`. Any other status is an abort. That
includes an answer that ends at a stop string, which only vLLM's front end can see.
"""


class VllmAnswerReporter:
    """Reports the answers of one vLLM scheduler's requests."""

    def __init__(self, scheduler: Any, stats: StatsReporter) -> None:
        # The manager has no such attribute under `skip_tokenizer_init`.
        tokenizer = getattr(scheduler.structured_output_manager, "tokenizer", None)
        self._detector, self._stats = ToolCallDetector(tokenizer), stats

    def report(self, request: "Request") -> None:
        """Send a finished request's answer at once, so that it precedes the next turn's lookup."""
        finish_reason = _FINISH_REASONS.get(request.status.name, FinishReason.ABORT)
        answer = self._detector.answer(request.output_token_ids, finish_reason)
        self._stats.record_answer(request.request_id, answer)
        self._stats.send(time.monotonic(), at_once=True)
