"""Stores what engines report about their namespaces, such as the model's names and the layout. Each
description is stored as a rule, so it outlives the engine and spreads through a fleet.
"""

import re
from collections.abc import Callable

import msgspec

from ascend_store.core.layouts import decode
from ascend_store.core.namespace import NamespaceInfo
from ascend_store.core.pages import KEY_BYTES
from ascend_store.protocol import wire
from ascend_store.rules.model import Rules

_RENEW_S, _TTL_S = 600, 30 * 86400
_CHECK_INTERVAL_S = 10.0
_MAX_MODELS, _MAX_GROUPS, _MAX_ALIGNMENT = 64, 1024, 1 << 24
_MAX_INFO_BYTES = 256 << 10


class NamespaceRegistry:
    """Records the namespace of each engine that attaches, and renews it while it is in use."""

    def __init__(self, rules: Rules, engines: Callable[[], list[wire.EngineInfo]]) -> None:
        self._rules, self._engines = rules, engines
        self._checked_at = 0.0

    def register(self, engine: wire.EngineInfo) -> None:
        """Store the description of its namespace that an engine sent when it attached, if it sent
        one. If the engines of one namespace have different layouts, the latest engine's layout is
        stored.

        Raise `ProtocolError` if the description is malformed.
        """
        if (info := engine.namespace_info) is None:
            return
        if info.id != engine.namespace or not _is_valid(info):
            raise wire.ProtocolError("a malformed namespace description")
        self._record(info)

    def tick(self) -> None:
        """Periodically renew the rule that describes each attached engine's namespace, so that it
        does not expire, and drop all rules that have expired.

        Renewing also adds the engine's model names back to the rule, because another node of the
        fleet may have replaced it with a version that lacks them.
        """
        if abs(self._rules.clock() - self._checked_at) < _CHECK_INTERVAL_S:
            return
        self._checked_at = self._rules.clock()
        for own in filter(None, (engine.namespace_info for engine in self._engines())):
            known = self._rules.namespaces.get(own.id, own)
            has_room = len(known.models) < _MAX_MODELS
            self._record(known._replace(models=own.models) if has_room else known)
        self._rules.forget_expired()

    def _record(self, info: NamespaceInfo) -> None:
        """Store a namespace's description as a rule, keeping the model names that were recorded for
        it earlier. Nothing is written unless the description has changed or the rule is due for
        renewal.
        """
        rules = self._rules
        known = rules.namespaces.get(info.id)
        models = known.models if known else ()
        models = tuple(dict.fromkeys(models + info.models))[-_MAX_MODELS:]
        info = info._replace(models=models)
        if info != known or rules.clock() >= rules.namespace_renewed_at(info.id) + _RENEW_S:
            rules.record_namespace(info, _TTL_S)


def _is_valid(info: NamespaceInfo) -> bool:
    """Return whether an engine's description of its namespace is well formed and within the size
    limits. The description spreads to every node of a fleet, so a bad one must be rejected here.
    """
    spec, (layout, num_shards, _) = info.spec, info.layout_entry
    return (
        re.fullmatch("[0-9a-f]{32}", info.id) is not None
        and len(info.directory) == KEY_BYTES
        and len(msgspec.msgpack.encode(info)) <= _MAX_INFO_BYTES
        and max(map(len, (info.tenant, *info.models))) <= 1024
        and len(spec.groups) <= _MAX_GROUPS
        and 0 < spec.hash_block_size <= spec.alignment <= _MAX_ALIGNMENT
        and 0 <= spec.lookahead <= _MAX_ALIGNMENT
        and is_layout_of(info, layout)
        and num_shards == tuple(sum(band.num_parts for band in half) for half in decode(layout))
    )


def is_layout_of(info: NamespaceInfo, layout: bytes) -> bool:
    """Return whether an encoded layout is well formed, and fits the namespace's cache spec."""
    try:
        halves = decode(layout)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    spec, bands = info.spec, [*halves.prefix, *halves.checkpoint]
    sections = [section for band in bands for section in band.sections]
    return (
        (bool(halves.prefix), bool(halves.checkpoint)) == (spec.has_prefix, spec.has_checkpoints)
        and all(band.num_parts > 0 for band in bands)
        and all(sum(band.num_parts for band in half) <= wire.MAX_SHARDS for half in halves)
        and all(0 <= s.group < len(set(spec.groups)) and s.block_bytes >= 0 for s in sections)
    )
