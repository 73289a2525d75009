"""Keeps the other children of a MultiConnector from returning invalidated KV.

A MultiConnector saves every request to all of its children, so a sibling's cache has copies of the
pages that the pool loaded. Its keys have no epoch, and emptying it could wipe a store that other
engines share. After an invalidation its hits are therefore discarded, as the MultiConnector itself
discards the hits of all children but one.
"""

import logging
import time
from collections.abc import Iterable
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

from ascend_store.engines.patching import Call, Patcher
from ascend_store.engines.vllm.request_params import is_remote_prefill

if TYPE_CHECKING:
    from vllm.v1.request import Request

logger = logging.getLogger(__name__)

_TRANSFER_LIFETIME_S = 600.0
"""How long KV may wait on a prefill engine. vLLM's point-to-point connectors give up at 480 s."""


class SiblingConnectors:
    """The other children of the engine's MultiConnector, if it has one."""

    def __init__(self, connectors: Iterable[Any], patcher: Patcher) -> None:
        self._patcher = patcher
        self._connectors = list(connectors)
        self._muted: list[Any] = []
        self._transfers_are_suspect_until = -inf

    def mute_after_invalidation(self, has_used_pool: bool) -> None:
        """Make vLLM ignore all further cache hits of each other connector that may hold invalidated
        KV.

        If the engine has not used the pool yet, it is only learning the epoch at which it starts. A
        connector whose cache starts empty with the engine is then left alone.
        """
        if has_used_pool and self._connectors:
            self._transfers_are_suspect_until = time.monotonic() + _TRANSFER_LIFETIME_S
        for connector in self._connectors:
            if connector in self._muted or (_starts_empty(connector) and not has_used_pool):
                continue
            self._muted.append(connector)
            self._patcher.wrap(
                connector,
                "KVConnectorBase_V1.get_num_new_matched_tokens",
                partial(_discard_cache_hit, connector),
            )
            logger.warning(
                "the pool's pages were invalidated, and %s may have copies of them, so it serves "
                "no more cache hits. Transfers from a prefill engine continue",
                type(connector).__name__,
            )

    def may_bring_outdated_kv(self, request: "Request") -> bool:
        """Return whether the request gets its KV from a prefill engine that may have computed it
        before the latest invalidation.
        """
        return time.monotonic() < self._transfers_are_suspect_until and is_remote_prefill(request)


def _discard_cache_hit(
    connector: Any, call: Call, request: "Request", *args: object, **kwargs: object
) -> object:
    match = call(request, *args, **kwargs)  # its other hooks rely on this call
    return (0, False) if match[0] and not _brings_requests_own_kv(connector, request) else match


def _brings_requests_own_kv(connector: Any, request: "Request") -> bool:
    """Return whether the connector would load KV that was computed for this very request."""
    if hasattr(connector, "has_preempted_request"):  # vllm-ascend's swap space
        return bool(connector.has_preempted_request(request.request_id))
    is_cache = any(word in type(connector).__name__ for word in ("Offload", "Store", "Pool"))
    return is_remote_prefill(request) and not is_cache


def _starts_empty(connector: Any) -> bool:
    """Return whether the connector is known to keep its cache only in this engine's memory."""
    name = type(connector).__name__
    if name == "OffloadingConnector":
        options = connector._kv_transfer_config.kv_connector_extra_config
        return bool(options.get("spec_name", "CPUOffloadingSpec") == "CPUOffloadingSpec")
    return name == "SimpleCPUOffloadConnector"
