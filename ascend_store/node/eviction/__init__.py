"""Which page goes when room is needed."""

from ascend_store.node.eviction.base import (
    HEAD,
    Asked,
    Clock,
    Eviction,
    MakeEviction,
    Policy,
    Prospects,
)
from ascend_store.node.eviction.learned import Learned
from ascend_store.node.eviction.lru import Lru

EVICTIONS: dict[str, MakeEviction] = {"learned": Learned, "lru": Lru}
"""By the value of the setting `eviction`."""

__all__ = ["EVICTIONS", "HEAD", "Asked", "Clock", "Eviction", "MakeEviction", "Policy", "Prospects"]
