"""Reads the fields of a request's `kv_transfer_params` that vLLM itself defines."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.request import Request

MAX_OFFLOAD_TOKENS = "max_offload_tokens"
Params = dict[str, object]


def is_remote_prefill(request: "Request") -> bool:
    """Return whether a prefill engine has computed this request's prompt for it."""
    return bool(params_of(request).get("do_remote_prefill"))


def max_offload_tokens(request: "Request") -> int | None:
    """Return vLLM's own cap on the tokens that a request saves, if the request has a valid one."""
    cap = params_of(request).get(MAX_OFFLOAD_TOKENS)
    return cap if type(cap) is int and cap >= 0 else None


def params_of(request: "Request") -> Params:
    """Return the request's `kv_transfer_params`, or an empty dict if they are not a dict."""
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
