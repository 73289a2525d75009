"""Reads and answers the `kv_transfer_params` with which a proxy joins prefill to decode."""

import re
from typing import TYPE_CHECKING, Annotated

import msgspec

from ascend_store.core.reasons import Reason
from ascend_store.engines.vllm.request_params import (
    MAX_OFFLOAD_TOKENS,
    Params,
    max_offload_tokens,
    params_of,
)
from ascend_store.features.disagg.decode import DecodeWait
from ascend_store.features.disagg.params import BatchPosition, TransferParams
from ascend_store.features.disagg.prefill import PrefillTransfer
from ascend_store.features.disagg.scheduler import DisaggScheduler
from ascend_store.features.hints import request_hints
from ascend_store.protocol.no_store import forbids_storing

if TYPE_CHECKING:
    from vllm.v1.request import Request

KEY = "ascend_store_handover"
_Id = Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{32})?\Z")]
_MAX_COUNT = (1 << 31) - 1
_Count = Annotated[int, msgspec.Meta(ge=0, le=_MAX_COUNT)]

_SAMPLE_ID = re.compile(r"(?P<index>\d{1,7})_(?P<parent>.+)", re.DOTALL)
_PROMPT_ID = re.compile(r"(?P<call>cmpl-.*?)-(?P<index>\d{1,7})(-[0-9a-f]{8})?", re.DOTALL)


class _CheckedParams(msgspec.Struct):
    sender: _Id
    namespace: _Id
    num_tokens: _Count
    name: _Id
    refusal: Reason | None = None
    prompt_index: _Count = 0
    scope: _Id = ""
    max_tokens: _Count = 0
    batch: _Id = ""


class DisaggRequests:
    """Tracks each request's side of a P/D transfer, from its arrival to its end."""

    def __init__(self, handovers: DisaggScheduler, role: str) -> None:
        self._handovers, self._role = handovers, role
        self._parts: dict[str, PrefillTransfer | DecodeWait | None] = {}

    def part(self, request: "Request") -> PrefillTransfer | DecodeWait | None:
        """Return the request's side of a transfer, or None. Every call returns the same object."""
        if request.request_id not in self._parts:
            self._parts[request.request_id] = self._read(request)
        return self._parts[request.request_id]

    def finish(self, request: "Request") -> Params | None:
        """End the request's side, and return the parameters that the proxy passes to the
        decoder.
        """
        part = self.part(request)
        del self._parts[request.request_id]
        if isinstance(part, DecodeWait):
            part.close()
        elif isinstance(part, PrefillTransfer):
            if request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"):
                return answer(request, self._role, part.transfer_params())
            part.abort()
        return None

    def step(self) -> None:
        self._handovers.renew_batches()

    def stop_waiting(self, request: "Request") -> None:
        """End the request's wait for a prefill engine, if it has one."""
        part = self.part(request)
        if isinstance(part, DecodeWait):
            part.close()

    def idle_seconds(self) -> float:
        """Return the time until the next poll if every request waits for a prefill, or else 0."""
        polls = []
        for part in self._parts.values():
            if not isinstance(part, DecodeWait) or part.is_over:
                return 0.0
            polls.append(part.next_look)
        if not polls:
            return 0.0
        return max(min(polls) - self._handovers.clock(), 0.0)

    def _read(self, request: "Request") -> PrefillTransfer | DecodeWait | None:
        params, position = params_of(request), position_of(request.request_id)
        if _is_prefill(request, self._role):
            max_tokens = min(max_offload_tokens(request) or 0, _MAX_COUNT)
            return PrefillTransfer(self._handovers, position, max_tokens)
        if self._role == "kv_producer":
            return None
        if "do_remote_prefill" not in params and self._role == "kv_consumer":
            return DecodeWait(self._handovers, position, None, is_announced=False)
        if params.get("do_remote_prefill") is not True:
            return None
        if KEY not in params:  # the proxy has called both engines at once
            return DecodeWait(self._handovers, position, None, is_announced=True)
        try:
            # Not strictly, since a proxy that speaks protobuf turns every number into a float.
            sound = msgspec.convert(params[KEY], _CheckedParams, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            self._handovers.warn(f"a request's {KEY} is malformed, so it waits for no pages")
            return None
        receipt = TransferParams(**msgspec.structs.asdict(sound))
        return DecodeWait(self._handovers, position, receipt, is_announced=True)


def position_of(request_id: str) -> BatchPosition:
    """vLLM tells the engine which requests are of one API call only through their ids.

    Prompt 2 of a completion call is `cmpl-<call>-2`, to which vLLM appends eight random hex digits
    unless that is turned off. With `n` above 1, sample 3 of any request has `3_` in front.
    """
    sample_index = 0
    if sample := _SAMPLE_ID.fullmatch(request_id):
        request_id, sample_index = sample["parent"], int(sample["index"])
    if prompt := _PROMPT_ID.fullmatch(request_id):
        return BatchPosition(prompt["call"], int(prompt["index"]), sample_index)
    return BatchPosition(request_id, 0, sample_index)


def answer(request: "Request", role: str, receipt: TransferParams) -> Params | None:
    """Return the `kv_transfer_params` of a prefill's response, or None for any other request."""
    params = params_of(request)
    if role == "kv_consumer" or params.get("do_remote_decode") is not True:
        return None
    refusal = receipt.refusal and receipt.refusal.value
    reply: Params = {"do_remote_prefill": True, "do_remote_decode": False}
    if (
        request_hints.KEY in params
    ):  # the proxy puts this reply in the place of all that its client sent
        reply[request_hints.KEY] = params[request_hints.KEY]
    if forbids_storing({name: params[name] for name in params.keys() - {MAX_OFFLOAD_TOKENS}}):
        reply[request_hints.KEY] = {"store": False}
    return reply | {KEY: receipt._asdict() | {"refusal": refusal}}


def answer_without_pool(request: "Request", role: str) -> Params | None:
    """Return the reply of an engine that does not use the pool, so that no decode engine waits."""
    return answer(request, role, TransferParams(refusal=Reason.BYPASSED))


def _is_prefill(request: "Request", role: str) -> bool:
    """Return whether this is a P/D prefill. Some proxies only ask a producer for one token."""
    is_implied = role == "kv_producer" and request.max_tokens == 1 and not request.pooling_params
    said = params_of(request).get("do_remote_decode", is_implied)
    return role != "kv_consumer" and said is True
