"""Breaks down the memory in use by kind of KV cache group, by namespace and by tenant."""

from collections import Counter, defaultdict
from dataclasses import astuple
from functools import lru_cache
from typing import Any

from ascend_store.core.layouts import decode
from ascend_store.core.specs import CacheSpec, Kind
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.memory.page_classes import MemoryUsage
from ascend_store.rules.model import NO_QUOTA, Rules

_MAX_NAMESPACES = 64


def status(memory: MemoryTier, rules: Rules) -> dict[str, Any]:
    """Return the fields of the node's status that break down the memory in use."""
    quotas = rules.quotas()
    kinds: Counter[Kind] = Counter()
    namespaces: dict[tuple[str, str], list[MemoryUsage]] = defaultdict(list)
    tenants: dict[str, list[MemoryUsage]] = defaultdict(list, {tenant: [] for tenant in quotas})
    for owner, use in memory.usage().items():
        namespaces[owner.namespace, owner.tenant].append(use)
        tenants[owner.tenant].append(use)
        if not owner.is_checkpoint:
            kinds[Kind.FULL] += use.used_bytes
        elif info := rules.namespaces.get(owner.namespace):
            for kind, share in _checkpoint_shares(info.spec, info.layout_entry.layout).items():
                kinds[kind] += round(use.used_bytes * share)
    largest = sorted(namespaces.items(), key=lambda item: -sum(u.used_bytes for u in item[1]))
    return {
        "pinned_bytes": memory.retained_bytes,
        "kinds": {str(kind): size for kind, size in kinds.items()},
        "namespaces": [
            {
                "namespace": name,
                "model": ", ".join(rules.namespaces[name].models)
                if name in rules.namespaces
                else "",
                "tenant": tenant,
                "pages": sum(use.pages for use in uses),
                "used_bytes": sum(use.used_bytes for use in uses),
            }
            for (name, tenant), uses in largest[:_MAX_NAMESPACES]
        ],
        "tenants": [
            {
                "tenant": tenant,
                "pages": sum(use.pages for use in uses),
                "used_bytes": sum(use.used_bytes for use in uses),
                "pinned_bytes": sum(use.retained_bytes for use in uses),
                "max_bytes": quotas.get(tenant, NO_QUOTA).max_bytes,
                "reserved_bytes": quotas.get(tenant, NO_QUOTA).reserved_bytes,
            }
            for tenant, uses in sorted(tenants.items())
        ],
    }


@lru_cache(1024)
def _checkpoint_shares(spec: CacheSpec, layout: bytes) -> dict[Kind, float]:
    """Return the fraction of a checkpoint's bytes that each kind of layer group, such as
    sliding-window or Mamba, takes up. This assumes a prompt that is longer than every sliding
    window.
    """
    groups = sorted(set(spec.groups), key=astuple)
    sizes: Counter[Kind] = Counter()
    for band in decode(layout).checkpoint:
        for section in band.sections:
            group = groups[section.group]
            num_blocks = max(1, group.span // group.block_size)
            sizes[group.kind] += band.num_parts * section.block_bytes * num_blocks
    return {kind: size / sizes.total() for kind, size in sizes.items() if size}
