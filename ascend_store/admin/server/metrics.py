"""A node's status as Prometheus metrics. No label comes from a request, a model or a namespace."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from ascend_store.core.pages import MEMORY_FACTORS, Tier
from ascend_store.core.reasons import Mode, Reason
from ascend_store.node.feature_guard import FeatureGuards
from ascend_store.protocol.hints import HintKind, HintRefusal
from ascend_store.v1 import admin_pb2 as pb

_PREFIX = "ascend_store_"
_LABELS = {"reason": list(map(str, Reason)), "tier": [*map(str, Tier), "direct"]}
_LABELS |= {"hint": list(map(str, HintKind)), "cause": list(map(str, HintRefusal))}
_LABELS |= {"feature": [each.name for each in FeatureGuards().all]}
_COUNTERS = {
    "tokens_hit": ("tier", "Tokens loaded from the pool, by the tier that had them."),
    "tokens_missed": ("reason", "Tokens that neither the engine's cache nor the pool supplied."),
    "saves_dropped": ("reason", "Saves that did not reach the pool."),
    "pages_removed": ("reason", "Pages that have left the memory."),
    "pages_stored": ("", "Pages that engines have saved to the memory."),
    "pages_read": ("", "Pages that engines' ranks have read from the memory."),
    "bytes_stored": ("", "Bytes that engines have saved to the memory."),
    "bytes_read": ("", "Bytes that engines' ranks have read from the memory."),
    "pages_written": ("tier", "Pages written to a tier below the memory."),
    "pages_fetched": ("tier", "Pages fetched from a tier below the memory."),
    "bytes_written": ("tier", "Bytes written to a tier below the memory."),
    "bytes_fetched": ("tier", "Bytes fetched from a tier below the memory."),
    "pages_shed": ("tier", "Pages that left the memory before a tier had them."),
    "pages_refused": ("tier", "Pages for which a tier had no room."),
    "pages_failed": ("tier", "Pages that could not be written to a tier."),
    "pages_corrupt": ("tier", "Pages that failed their checksum."),
    "pages_expired": ("tier", "Pages that were found too old when they were fetched."),
    "outages": ("tier", "Times that a tier's circuit breaker has opened."),
    "hints_honoured": ("hint", "Requests' hints that took effect."),
    "hints_refused": ("cause", "Requests' hints that did not."),
    "clients_refused": ("", "Clients that broke the protocol."),
    "features_failed": ("feature", "Optional features that have raised, and are off."),
}

Series = Iterable[tuple[Sequence[str], float]]


def families(node: pb.NodeStatus, num_near_misses: int) -> Iterator[Metric]:
    yield from _counters(node)
    for name, text, value in (
        ("uptime_seconds", "Since the node started.", node.uptime_s),
        ("draining", "1 while the node takes no pages.", node.draining),
        ("pages", "Pages in the memory.", node.pages),
        ("leased_bytes", "Memory that is lent for copies.", node.leased_bytes),
        ("leases", "Copies under way.", node.queues.leases),
        ("oldest_lease_seconds", "Age of the oldest lease.", node.queues.oldest_lease_s),
        ("pinned_bytes", "Memory that is pinned.", node.pinned_bytes),
        ("lent_bytes", "The host's memory in the backend.", node.lent_bytes),
        ("near_miss_namespaces", "Engines' namespaces that nearly match another.", num_near_misses),
    ):
        yield _gauge(name, text, [], [([], value)])
    yield _gauge("build_info", "The release.", ["version"], [([node.version], 1)])
    engines = (([mode], sum(each.mode == mode for each in node.engines)) for mode in Mode)
    yield _gauge("engines", "Attached engines, by their switch.", ["mode"], engines)
    queues = (([name], getattr(node.queues, name)) for name in ("lookups", "loads", "saves"))
    yield _gauge("waiting", "Calls that wait for a tier or for room.", ["queue"], queues)
    kinds = (([kind], size) for kind, size in node.kinds.items())
    yield _gauge("group_used_bytes", "Memory by kind of group.", ["kind"], kinds)
    for name, text in (
        ("used_bytes", "A tenant's memory."),
        ("pinned_bytes", "A tenant's pinned memory."),
        ("max_bytes", "A tenant's quota, or 0."),
        ("reserved_bytes", "A tenant's reserved share."),
    ):
        tenants = (([each.tenant], getattr(each, name)) for each in node.tenants)
        yield _gauge(f"tenant_{name}", text, ["tenant"], tenants)
    yield from _tiers(node)
    yield from _estimates(node.estimates)
    if node.HasField("fleet"):
        is_up = node.fleet.state == "up"
        yield _gauge("fleet_up", "1 while the fleet's Redis answers.", [], [([], is_up)])
        yield _gauge("fleet_nodes", "Nodes in the fleet.", [], [([], node.fleet.nodes)])
    yield _latencies(node)


def _counters(node: pb.NodeStatus) -> Iterator[Metric]:
    """Every series is there from the start, or a rate would miss its first rise."""
    for name, (label, text) in _COUNTERS.items():
        # By convention the unit comes last.
        words = name.split("_")[:: -1 if name.startswith("bytes") else 1]
        family = CounterMetricFamily(_PREFIX + "_".join(words), text, labels=[label] * bool(label))
        for values in [[value] for value in _LABELS[label]] if label else [[]]:
            family.add_metric(values, node.counts.get(".".join((name, *values)), 0))
        yield family
    missed = sum(n for name, n in node.counts.items() if name.startswith("tokens_missed."))
    text = "Tokens that engines lacked: the sum of those hit and those missed."
    yield CounterMetricFamily(_PREFIX + "tokens_asked", text, node.counts["tokens_hit"] + missed)


def _estimates(estimates: pb.Estimates) -> Iterator[Metric]:
    """Counters, so that a query can choose the period."""
    text = "Tokens that the estimates cover."
    yield CounterMetricFamily(_PREFIX + "estimate_tokens_asked", text, estimates.tokens_asked)
    text = "Tokens that the memory would have supplied at a multiple of its size."
    family = CounterMetricFamily(_PREFIX + "estimate_tokens_hit", text, labels=["memory"])
    hits = {size.memory_factor: size.tokens_hit for size in estimates.sizes}
    for factor in (*MEMORY_FACTORS, 0):
        family.add_metric([f"{factor:g}x" if factor else "unlimited"], hits.get(factor, 0))
    yield family


def _tiers(node: pb.NodeStatus) -> Iterator[Metric]:
    below = {"disk": node.disk, "backend": node.backend}
    below = {name: tier for name, tier in below.items() if tier.name}
    sized: dict[str, pb.NodeStatus | pb.TierStatus] = {"memory": node}
    sized |= {"disk": node.disk} if "disk" in below else {}
    for name, text in (("capacity_bytes", "A tier's size."), ("used_bytes", "What a tier holds.")):
        yield _gauge(name, text, ["tier"], (([t], getattr(of, name)) for t, of in sized.items()))
    is_open = {name: tier.state == "down" for name, tier in below.items()}
    is_open |= {"direct": any(rank.state == "down" for rank in node.direct)} if node.direct else {}
    breakers = (([name], value) for name, value in is_open.items())
    yield _gauge("breaker_open", "1 while a tier is down.", ["tier"], breakers)
    backlogs = (([name], tier.backlog_bytes) for name, tier in below.items())
    yield _gauge("backlog_bytes", "What waits to be written to a tier.", ["tier"], backlogs)
    speeds = [
        ([name, op], speed)
        for name, tier in below.items()
        for op, speed in (("get", tier.get_bytes_per_s), ("put", tier.put_bytes_per_s))
    ]
    yield _gauge("speed_bytes_per_second", "As measured, or 0.", ["tier", "call"], speeds)


def _latencies(node: pb.NodeStatus) -> Metric:
    text = "Engines' lookups, loads and saves at the memory, and the node's calls to other tiers."
    family = HistogramMetricFamily(_PREFIX + "call_seconds", text, labels=["call", "tier"])
    for name, latencies in sorted(node.latencies.items()):
        call, _, tier = name.partition(".")
        bounds = [*map(str, latencies.bounds_s), "+Inf"]
        buckets = list(zip(bounds, accumulate(latencies.counts), strict=True))
        family.add_metric([call, tier or "memory"], buckets, latencies.total_s)
    return family


def _gauge(name: str, text: str, labels: Sequence[str], series: Series) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, text, labels=labels)
    for values, value in series:
        family.add_metric(values, value)
    return family
