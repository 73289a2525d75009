"""Which page goes when room is needed."""

from ascend_store.features.learned_eviction.policy import LearnedPolicy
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

EVICTIONS: dict[str, MakeEviction] = {"learned": LearnedPolicy, "lru": LruPolicy}
"""By the value of the setting `eviction`."""

__all__ = [
    "EVICTIONS",
    "HEAD",
    "Clock",
    "EvictionPolicy",
    "LookupAccess",
    "MakeEviction",
    "PredictedScores",
    "TenantEvictor",
]
