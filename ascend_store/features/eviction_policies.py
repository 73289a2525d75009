"""The eviction policies that the setting `eviction` and `ascend-store simulate` can choose from."""

from ascend_store.features.learned_eviction.policy import LearnedPolicy
from ascend_store.node.eviction import LruPolicy, MakeEviction

EVICTIONS: dict[str, MakeEviction] = {"learned": LearnedPolicy, "lru": LruPolicy}
