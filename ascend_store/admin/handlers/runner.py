"""Runs the admin process's calls. A state machine."""

import logging
from collections.abc import Callable, Generator, Mapping

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from ascend_store.admin.handlers.task import Handler, Result, Task, Yield
from ascend_store.admin.messages import HandlerCall, HandlerReply, RpcError
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

_REQUESTS: dict[str, type[Message]] = {"FindRequest": pb.Prompt, "AskBackend": pb.LocateRequest}
_REQUESTS |= {"FindHolders": pb.Explanation, "RecordRules": pb.Outcome}
_REQUESTS |= dict.fromkeys(("RecordEpochs", "ConfirmEpochs", "ConfirmEpochsOrForget"), pb.Outcome)
_REQUESTS |= {
    method.name: GetMessageClass(method.input_type)
    for method in pb.DESCRIPTOR.services_by_name["AdminService"].methods
}
_MAX_CALLS = 1024


class HandlerRunner:
    """However many calls have more to do, one slice runs between two turns of the engines."""

    def __init__(
        self, handlers: Mapping[str, Handler], send: Callable[[HandlerReply], None]
    ) -> None:
        self._handlers, self._send = handlers, send
        self._ready: dict[int, Task[Result]] = {}
        self._waiting: dict[int, Task[Result]] = {}

    @property
    def has_more(self) -> bool:
        return bool(self._ready)

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def take(self, call: HandlerCall) -> None:
        self._ready[call.id] = self._work(call)

    def cancel(self, call_id: int) -> None:
        if work := self._ready.pop(call_id, None) or self._waiting.pop(call_id, None):
            work.close()

    def cancel_all(self) -> None:
        for call_id in [*self._ready, *self._waiting]:
            self.cancel(call_id)

    def advance(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for call_id, work in waiting.items():
            self._step(call_id, work)
        if (first := next(iter(self._ready), None)) is not None:
            self._step(first, self._ready.pop(first))

    def _work(self, call: HandlerCall) -> Task[Result]:
        if len(self._ready) + len(self._waiting) >= _MAX_CALLS:
            raise RpcError("RESOURCE_EXHAUSTED", f"the limit is {_MAX_CALLS} calls at once")
        if call.method not in self._handlers:  # from a node of a later release
            raise RpcError("UNIMPLEMENTED", f"this node's release has no {call.method}")
        result = self._handlers[call.method](_REQUESTS[call.method].FromString(call.request), call)
        return (yield from result) if isinstance(result, Generator) else result

    def _step(self, call_id: int, work: Task[Result]) -> None:
        answer = HandlerReply(id=call_id)
        try:
            (self._ready if next(work) is Yield.MORE else self._waiting)[call_id] = work
            return
        except StopIteration as end:
            if isinstance(end.value, list):
                answer.prompts = end.value
            else:
                answer.response = end.value.SerializeToString()
        except RpcError as error:
            answer.code, answer.error = error.code, str(error)
        except Exception:  # the engines must not pay for it
            logger.exception("an admin call failed")
            answer.code, answer.error = "INTERNAL", "the node's log has the traceback"
        self._send(answer)
