"""Eviction policies, which decide which page leaves the memory when room is needed.

`base` is the interface of a policy, and `lru` the built-in one. `fallback` runs LRU beside another
policy, to take over if that one raises. The default policy is in `features/learned_eviction`.
"""

from ascend_store.node.eviction.base import (
    HEAD,
    Clock,
    EvictionPolicy,
    LookupAccess,
    MakeEviction,
    PredictedScores,
    TenantEvictor,
)
from ascend_store.node.eviction.lru import LruPolicy

__all__ = [
    "HEAD",
    "Clock",
    "EvictionPolicy",
    "LookupAccess",
    "LruPolicy",
    "MakeEviction",
    "PredictedScores",
    "TenantEvictor",
]
