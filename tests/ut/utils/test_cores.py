"""The number of usable cores respects both the affinity mask and the cgroups' CPU limits."""

import os

import pytest

from ascend_store.utils.cores import num_usable_cores


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/node", {}, 96),
        ("0::/pod/node", {"pod/node/cpu.max": "max 100000"}, 96),
        ("0::/pod/node", {"pod/node/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "20000000 100000"}, 96),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "800", "cpu/cpu.cfs_period_us": "100"}, 8),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 96),
    ],
)
def test_the_lowest_limit_counts(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert num_usable_cores(tmp_path) == expected
