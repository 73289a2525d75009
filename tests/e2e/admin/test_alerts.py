"""Test the alert rules with promtool, on synthetic series.

In promtool's notation, `a+bxN` starts at a and rises by b each minute for N minutes.
"""

import re
from typing import NamedTuple

import pytest

from tests.support.monitoring import FILES, ROOT, RULES, promtool_test, series

POOL = {"job": "llm/pool", "namespace": "llm"}
NODE = {**POOL, "instance": "host-a"}
BACKEND, DISK = 'tier="backend"', 'tier="disk"'


class Case(NamedTuple):
    """An alert's expected labels at one minute, or None if it must not fire.

    No other alert may fire.
    """

    minute: int
    labels: dict | None
    values: dict


def writes(**lost):
    """Return series for 100 write-backs a minute, of which `lost` do not succeed."""
    pages = {"written": 100 - sum(lost.values()), "shed": 0, "refused": 0, "failed": 0} | lost
    return {f"pages_{name}_total {DISK}": f"0+{n}x30" for name, n in pages.items()}


def hits(before, after, asked=60000):
    """Return series in which the hit rate changes from `before` to `after` at one hour."""
    values = f"0+{asked * before}x59 {60 * asked * before}+{asked * after}x50"
    return {'tokens_hit_total tier="memory"': values, "tokens_asked_total": f"0+{asked}x110"}


def wear(values, rated=1):
    return {"drive_writes_per_day": values, "rated_drive_writes_per_day": f"{rated}x1500"}


def dropped(reason, values):
    return {f'saves_dropped_total reason="{reason}"': values}


CASES = {
    "NodeDown": {
        "silent": Case(12, NODE, {"up": "1x5 0x10"}),
        "in one Pod after another": Case(6, NODE, {"up": "0x2 stale", 'up pod="b"': "_x3 0x5"}),
        "restarted": Case(9, None, {"up": "1x5 0x3 1x5"}),
    },
    "NodeGone": {
        "with its Pod": Case(20, NODE, {"up": "1x5 stale"}),
        "upgraded": Case(20, None, {"up": "1x5 stale", 'up pod="b"': "_x9 1x20"}),
        "a sidecar": Case(20, None, {'up instance="vllm-0" pod="vllm-0"': "1x5 stale"}),
        "long ago": Case(70, None, {"up": "1x5 stale"}),
    },
    "PoolDown": {
        "gone": Case(20, POOL, {"build_info": "1x5 stale"}),
        "never there": Case(11, POOL, {"build_info": "_"}),
        "one node is left": Case(20, None, {'build_info instance="host-b"': "1x5 stale"}),
    },
    "NodeDraining": {
        "forgotten": Case(35, NODE, {"draining": "0 1x40"}),
        "for a while": Case(20, None, {"draining": "0 1x40"}),
    },
    "BackendDown": {
        "out": Case(12, NODE, {f"breaker_open {BACKEND}": "0x3 1x10"}),
        "flapping": Case(10, NODE, {f"breaker_open {BACKEND}": "1 1 1 0 1 1 1 1 0 1 1"}),
        "for ranks": Case(12, NODE, {'breaker_open tier="direct"': "0x3 1x10"}),
        "restarted": Case(7, None, {f"breaker_open {BACKEND}": "0x3 1x2 0x5"}),
    },
    "DiskDown": {
        "out": Case(12, NODE, {f"breaker_open {DISK}": "0x3 1x10"}),
        "stalled once": Case(5, None, {f"breaker_open {DISK}": "0x3 1 0x5"}),
    },
    "DiskFolderDown": {
        "dead": Case(12, NODE, {"disk_folders_down": "0x3 1x10"}),
        "stalled once": Case(5, None, {"disk_folders_down": "0x3 1 0x5"}),
    },
    "FleetDown": {
        "out": Case(10, NODE, {"fleet_up": "1x3 0x10"}),
        "restarted": Case(6, None, {"fleet_up": "1x3 0x2 1x5"}),
    },
    "ChecksumFailures": {
        "one": Case(6, NODE | {"tier": "disk"}, {f"pages_corrupt_total {DISK}": "0x4 1x40"}),
        "long ago": Case(40, None, {f"pages_corrupt_total {DISK}": "0x4 1x40"}),
    },
    "SavesShed": {
        "steadily": Case(20, NODE | {"reason": "backlog"}, dropped("backlog", "0+5x30")),
        "in a burst": Case(20, None, dropped("backlog", "0x15 900x10")),
        "on purpose": Case(20, None, dropped("switched_off", "0+500x30")),
        "by eviction's choice": Case(20, None, dropped("declined", "0+500x30")),
    },
    "WritesShed": {
        "a third": Case(20, NODE | {"tier": "disk"}, writes(shed=11, refused=11, failed=11)),
        "all": Case(20, NODE | {"tier": "disk"}, writes(refused=100)),
        "a few": Case(20, None, writes(shed=5)),
    },
    "DiskWearsOut": {
        "without a budget": Case(1450, NODE, wear("20x1500")),
        "drives that are rated for it": Case(1450, None, wear("3x1500", rated=3)),
        "a new node's first day": Case(1450, None, wear("1+0.0007x1440 1x60")),
    },
    "HitsFell": {
        "to a third": Case(95, POOL, hits(0.6, 0.2)),
        "to nothing": Case(95, POOL, hits(0.6, 0)),
        "a little": Case(95, None, hits(0.6, 0.4)),
        "never high": Case(95, None, hits(0.05, 0)),
        "with hardly any traffic": Case(95, None, hits(0.6, 0, asked=600)),
    },
    "NearMiss": {
        "lasting": Case(95, POOL, {"near_miss_namespaces": "0 1x100"}),
        "after a rollout": Case(80, None, {"near_miss_namespaces": "0 1x80"}),
    },
    "LeasesStuck": {
        "a stopped worker": Case(5, NODE, {"oldest_lease_seconds": "0+60x10"}),
        "a slow copy": Case(5, None, {"oldest_lease_seconds": "0x2 10 70 0"}),
    },
}


def inputs(values, job):
    """Yield promtool's input series. Each key is a metric's name and any non-default labels."""
    for key, samples in values.items():
        name = key.split()[0]
        labels = {**NODE, "job": job, "pod": "a", **dict(re.findall(r'(\w+)="(.*?)"', key))}
        yield {
            "series": series(name if name == "up" else f"ascend_store_{name}", labels),
            "values": samples,
        }


def promtool_group(name, minute, input_series, firing):
    expected = [{"labels": series("ALERTS", labels), "value": 1} for labels in firing]
    check = {"expr": 'ALERTS{alertstate="firing"}', "eval_time": f"{minute}m"}
    checks = [{**check, "exp_samples": expected}]
    return {"name": name, "input_series": input_series, "promql_expr_test": checks}


@pytest.mark.parametrize("short_name", CASES)
def test_an_alert_fires_when_it_should_and_only_for_its_own_release(short_name, tmp_path):
    name, tests = f"AscendStore{short_name}", []
    for title, (minute, labels, values) in CASES[short_name].items():
        alive = {"build_info": f"1x{minute}"}
        own = list(inputs(alive | values, POOL["job"]))
        firing = []
        if labels is not None:
            assert set(re.findall(r"\$labels\.(\w+)", str(RULES[name]))) <= labels.keys()
            firing = [labels | RULES[name]["labels"] | {"alertname": name, "alertstate": "firing"}]
            theirs = [*inputs(alive, POOL["job"]), *inputs(values, "llm/other")]
            tests.append(promtool_group(f"{title}, in another release", minute, theirs, []))
        well = inputs(alive | {"up": f"1x{minute}"}, "llm/other")
        tests.append(promtool_group(title, minute, [*own, *well], firing))
    rules = (FILES / "alerts.yaml").read_text()
    promtool_test(tmp_path, tests, rules.replace('job="ascend-store"', f'job="{POOL["job"]}"'))


def test_every_alert_has_both_kinds_of_case_and_a_runbook():
    assert [f"AscendStore{name}" for name in CASES] == list(RULES)
    assert all(len({c.labels is None for c in cases.values()}) == 2 for cases in CASES.values())
    assert re.findall(
        r"^### (\w+)$", (ROOT / "docs/guides/operations/alerts.md").read_text(), re.M
    ) == list(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/guides/operations/alerts.md#{name.lower()}"
