"""Reads and writes the `kv_transfer_params` that a P/D proxy passes from prefill to decode."""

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
    """The schema that validates a `TransferParams` from a request, which is untrusted input."""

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
    """Tracks the requests that take part in a P/D transfer, from their arrival to their end.

    A request's *side* is this engine's state for its transfer: a `PrefillTransfer` or a
    `DecodeWait`.
    """

    def __init__(self, transfers: DisaggScheduler, role: str) -> None:
        self._transfers, self._role = transfers, role
        self._sides: dict[str, PrefillTransfer | DecodeWait | None] = {}

    def side(self, request: "Request") -> PrefillTransfer | DecodeWait | None:
        """Return this engine's state for the request's P/D transfer, or None if it has no transfer.

        Every call for one request returns the same object.
        """
        if request.request_id not in self._sides:
            self._sides[request.request_id] = self._start_side(request)
        return self._sides[request.request_id]

    def finish(self, request: "Request") -> Params | None:
        """End this engine's part in the request's P/D transfer.

        For a prefill, return the `kv_transfer_params` that the proxy passes to the decode engine.
        Otherwise return None.
        """
        side = self.side(request)
        del self._sides[request.request_id]
        if isinstance(side, DecodeWait):
            side.close()
        elif isinstance(side, PrefillTransfer):
            if request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED"):
                return prefill_reply(request, self._role, side.transfer_params())
            side.abort()
        return None

    def step(self) -> None:
        """Keep the pages of finished prefills held in the pool while other prompts of the same API
        call still run. Call this in every step.
        """
        self._transfers.renew_batches()

    def stop_waiting(self, request: "Request") -> None:
        """End the request's wait for a prefill engine, if it has one."""
        side = self.side(request)
        if isinstance(side, DecodeWait):
            side.close()

    def idle_seconds(self) -> float:
        """If every request is waiting for a prefill engine, return the seconds until the pool is
        next polled for their KV. Otherwise return 0.
        """
        polls = []
        for side in self._sides.values():
            if not isinstance(side, DecodeWait) or side.is_over:
                return 0.0
            polls.append(side.wake_at)
        if not polls:
            return 0.0
        return max(min(polls) - self._transfers.clock(), 0.0)

    def _start_side(self, request: "Request") -> PrefillTransfer | DecodeWait | None:
        """Create this engine's state for the request's P/D transfer from its `kv_transfer_params`,
        or return None if it has no transfer.
        """
        params, position = params_of(request), position_of(request.request_id)
        if _is_prefill(request, self._role):
            max_tokens = min(max_offload_tokens(request) or 0, _MAX_COUNT)
            return PrefillTransfer(self._transfers, position, max_tokens)
        if self._role == "kv_producer":
            return None
        if "do_remote_prefill" not in params and self._role == "kv_consumer":
            return DecodeWait(self._transfers, position, None, is_announced=False)
        if params.get("do_remote_prefill") is not True:
            return None
        if KEY not in params:  # the proxy has called both engines at once
            return DecodeWait(self._transfers, position, None, is_announced=True)
        try:
            # Convert leniently, since a proxy that uses protobuf turns every number into a float.
            checked = msgspec.convert(params[KEY], _CheckedParams, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            self._transfers.warn(f"a request's {KEY} is malformed, so it waits for no pages")
            return None
        transfer_params = TransferParams(**msgspec.structs.asdict(checked))
        return DecodeWait(self._transfers, position, transfer_params, is_announced=True)


def position_of(request_id: str) -> BatchPosition:
    """Return the request's position within its API call, which only its id reveals.

    Prompt 2 of a completion call has the id `cmpl-<call>-2`, to which vLLM appends eight random hex
    digits unless that is turned off. With `n` above 1, sample 3 of any request has `3_` in front.
    """
    sample_index = 0
    if sample := _SAMPLE_ID.fullmatch(request_id):
        request_id, sample_index = sample["parent"], int(sample["index"])
    if prompt := _PROMPT_ID.fullmatch(request_id):
        return BatchPosition(prompt["call"], int(prompt["index"]), sample_index)
    return BatchPosition(request_id, 0, sample_index)


def prefill_reply(request: "Request", role: str, transfer_params: TransferParams) -> Params | None:
    """Return the `kv_transfer_params` of a prefill's response, or None for any other request."""
    params = params_of(request)
    if role == "kv_consumer" or params.get("do_remote_decode") is not True:
        return None
    refusal = transfer_params.refusal and transfer_params.refusal.value
    reply: Params = {"do_remote_prefill": True, "do_remote_decode": False}
    # The proxy replaces all of the client's parameters with this reply, so copy the hint into it.
    if request_hints.KEY in params:
        reply[request_hints.KEY] = params[request_hints.KEY]
    if forbids_storing({name: params[name] for name in params.keys() - {MAX_OFFLOAD_TOKENS}}):
        reply[request_hints.KEY] = {"store": False}
    return reply | {KEY: transfer_params._asdict() | {"refusal": refusal}}


def prefill_reply_without_pool(request: "Request", role: str) -> Params | None:
    """Return the `kv_transfer_params` for a prefill's response, on an engine that runs without the
    pool.

    They tell the decode engine not to wait for KV. The result is None for any other request.
    """
    return prefill_reply(request, role, TransferParams(refusal=Reason.BYPASSED))


def _is_prefill(request: "Request", role: str) -> bool:
    """Return whether the request is the prefill side of a P/D transfer.

    `do_remote_decode` normally says so. Some proxies do not set it, so a request without it also
    counts if it asks a `kv_producer` engine for a single token.
    """
    is_implied = role == "kv_producer" and request.max_tokens == 1 and not request.pooling_params
    remote_decode = params_of(request).get("do_remote_decode", is_implied)
    return role != "kv_consumer" and remote_decode is True
