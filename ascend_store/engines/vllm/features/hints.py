"""Collects a request's hints from each place in which vLLM lets a client put them."""

from typing import TYPE_CHECKING

from ascend_store.engines.vllm.request_params import (
    MAX_OFFLOAD_TOKENS,
    max_offload_tokens,
    params_of,
)
from ascend_store.engines.vllm.versions import release
from ascend_store.features.hints.request_hints import KEY, RELEASE, RETAIN, Action, HintParser
from ascend_store.protocol.hints import Hint

if TYPE_CHECKING:
    from vllm.v1.request import Request


def read_hint(request: "Request", parser: HintParser) -> Hint | None:
    """Parse and return the request's hint, or None. Each call updates the parser's counters."""
    if request.sampling_params is not None:
        extra = request.sampling_params.extra_args  # which has an HTTP request's vllm_xargs
    else:
        extra = request.pooling_params.extra_kwargs
    envelope = release().kv_hints(request)
    if not extra and not request.kv_transfer_params and envelope is None:
        return None

    actions: list[Action] = []
    other_fields = [extra]
    if params := dict(params_of(request)):
        if (payload := params.pop(KEY, None)) is not None:
            actions.append((KEY, "1", payload))
        if max_offload_tokens(request) is not None:
            del params[MAX_OFFLOAD_TOKENS]
        other_fields = [(extra or {}) | {"kv_transfer_params": params}]
    for action in envelope.actions if envelope is not None else ():
        if action.action_type in (KEY, RETAIN, RELEASE):
            actions.append((action.action_type, action.action_version, action.payload))
        else:
            other_fields.append({action.action_type: action.payload or True})
    return parser.read(actions, other_fields)
