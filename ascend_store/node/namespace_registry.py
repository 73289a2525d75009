"""Keeps what engines tell of their namespaces as rules, so that it outlasts them."""

import re
from collections.abc import Callable

import msgspec

from ascend_store.core.layouts import decode
from ascend_store.core.namespace import NamespaceInfo
from ascend_store.core.pages import KEY_BYTES
from ascend_store.protocol import wire
from ascend_store.rules.model import Rules

_RENEW_S, _LAPSE_S = 600, 30 * 86400
_CHECK_INTERVAL_S = 10.0
_MAX_MODELS, _MAX_GROUPS, _MAX_ALIGNMENT = 64, 1024, 1 << 24
_MAX_PROFILE_BYTES = 256 << 10


class NamespaceRegistry:
    def __init__(self, rules: Rules, engines: Callable[[], list[wire.EngineInfo]]) -> None:
        self._rules, self._engines = rules, engines
        self._checked_at = 0.0

    def register(self, engine: wire.EngineInfo) -> None:
        """Record an engine's namespace. The last engine to attach sets the namespace's layout.

        Raise `ProtocolError` if the description is malformed.
        """
        if (profile := engine.namespace_info) is None:
            return
        if profile.id != engine.namespace or not _is_sound(profile):
            raise wire.ProtocolError("a malformed profile")
        self._keep(profile)

    def tick(self) -> None:
        """Renew those in use, and put back a name that lost to another node's rule. Then forget
        all rules that have lapsed.
        """
        if abs(self._rules.clock() - self._checked_at) < _CHECK_INTERVAL_S:
            return
        self._checked_at = self._rules.clock()
        for own in filter(None, (engine.namespace_info for engine in self._engines())):
            known = self._rules.namespaces.get(own.id, own)
            has_room = len(known.models) < _MAX_MODELS
            self._keep(known._replace(models=own.models) if has_room else known)
        self._rules.forget_expired()

    def _keep(self, profile: NamespaceInfo) -> None:
        rules = self._rules
        known = rules.namespaces.get(profile.id)
        models = known.models if known else ()
        models = tuple(dict.fromkeys(models + profile.models))[-_MAX_MODELS:]
        profile = profile._replace(models=models)
        if profile != known or rules.clock() >= rules.namespace_renewed_at(profile.id) + _RENEW_S:
            rules.record_namespace(profile, _LAPSE_S)


def _is_sound(profile: NamespaceInfo) -> bool:
    """Every node of a fleet will keep it, and work out the sizes of pages from it."""
    spec, (layout, num_shards, _) = profile.spec, profile.layout_entry
    return (
        re.fullmatch("[0-9a-f]{32}", profile.id) is not None
        and len(profile.directory) == KEY_BYTES
        and len(msgspec.msgpack.encode(profile)) <= _MAX_PROFILE_BYTES
        and max(map(len, (profile.tenant, *profile.models))) <= 1024
        and len(spec.groups) <= _MAX_GROUPS
        and 0 < spec.hash_block_size <= spec.alignment <= _MAX_ALIGNMENT
        and 0 <= spec.lookahead <= _MAX_ALIGNMENT
        and is_layout_of(profile, layout)
        and num_shards == tuple(sum(band.num_parts for band in half) for half in decode(layout))
    )


def is_layout_of(profile: NamespaceInfo, layout: bytes) -> bool:
    try:
        halves = decode(layout)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
    spec, bands = profile.spec, [*halves.prefix, *halves.checkpoint]
    sections = [section for band in bands for section in band.sections]
    return (
        (bool(halves.prefix), bool(halves.checkpoint)) == (spec.has_prefix, spec.has_checkpoints)
        and all(band.num_parts > 0 for band in bands)
        and all(sum(band.num_parts for band in half) <= wire.MAX_SHARDS for half in halves)
        and all(0 <= s.group < len(set(spec.groups)) and s.block_bytes >= 0 for s in sections)
    )
