"""Who has the memory: by kind of group, by namespace and by tenant."""

from collections import Counter, defaultdict
from dataclasses import astuple
from functools import lru_cache
from typing import Any

from ascend_store.core.layouts import decode
from ascend_store.core.rules import Rules
from ascend_store.core.specs import CacheSpec, Kind
from ascend_store.node.tier import MemoryTier

_MAX_NAMESPACES = 64


def status(memory: MemoryTier, rules: Rules) -> dict[str, Any]:
    kinds: Counter[str] = Counter()
    namespaces: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    tenants = defaultdict(
        Counter, {r.quota.tenant: Counter[str]() for r in rules.in_force("quota/")}
    )
    for origin, use in memory.usage().items():
        namespaces[origin.namespace, origin.tenant].update(use._asdict())
        tenants[origin.tenant].update(use._asdict())
        shares = {Kind.FULL: 1.0}
        if origin.is_checkpoint:
            profile = rules.profiles.get(origin.namespace)
            shares = _checkpoint_shares(profile.spec, profile.listing.layout) if profile else {}
        kinds.update({str(kind): round(use.used_bytes * part) for kind, part in shares.items()})
    largest = sorted(namespaces.items(), key=lambda item: -item[1]["used_bytes"])
    return {
        "pinned_bytes": sum(use["pinned_bytes"] for use in tenants.values()),
        "kinds": dict(kinds),
        "namespaces": [
            {
                "namespace": name,
                "model": ", ".join(rules.profiles[name].models) if name in rules.profiles else "",
                "tenant": tenant,
                "pages": use["pages"],
                "used_bytes": use["used_bytes"],
            }
            for (name, tenant), use in largest[:_MAX_NAMESPACES]
        ],
        "tenants": [
            {
                "tenant": tenant,
                **{name: use[name] for name in ("pages", "used_bytes", "pinned_bytes")},
                "max_bytes": rules.quota(tenant).max_bytes,
                "reserved_bytes": rules.quota(tenant).reserved_bytes,
            }
            for tenant, use in sorted(tenants.items())
        ],
    }


@lru_cache(1024)
def _checkpoint_shares(spec: CacheSpec, layout: bytes) -> dict[Kind, float]:
    """A checkpoint with several kinds of group is divided as one whose windows are full."""
    groups = sorted(set(spec.groups), key=astuple)
    sizes: Counter[Kind] = Counter()
    for band in decode(layout).checkpoint:
        for section in band.sections:
            group = groups[section.group]
            num_blocks = max(1, group.span // group.block_size)
            sizes[group.kind] += band.num_parts * section.block_bytes * num_blocks
    return {kind: size / sizes.total() for kind, size in sizes.items() if size}
