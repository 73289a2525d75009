"""Test the accounting of the disk's write budget, and that it survives a restart."""

import os
from pathlib import Path

import pytest

from ascend_store.cli.doctor import pool_checks
from ascend_store.core.errors import SettingsError
from ascend_store.features.write_budget.budget import DAY_S, WriteBudget
from ascend_store.features.write_budget.wear import DiskWear, drive_bytes
from ascend_store.settings import load_settings
from tests.support.paths import ROOT

GiB = 1 << 30


class Clock:
    now = 20_000.0 * DAY_S

    def __call__(self):
        return self.now


def disk_wear(folder, clock, disk=ROOT, **given):
    """Return a `DiskWear`. It only measures `disk`, and writes nothing there."""
    given |= {"disk": str(disk), "disk_size": "1GiB", "state_dir": folder}
    return DiskWear(load_settings(given, env={}), clock)


def test_the_budget_refills_evenly_and_holds_only_one_day():
    budget = WriteBudget(2400, clock := Clock())
    budget.spend(3000)
    assert budget.remaining_bytes() == -600
    clock.now += DAY_S / 2
    assert (budget.remaining_bytes(), budget.bytes_in_last_day()) == (600, 3000)
    budget.spend(100)
    clock.now += DAY_S / 2
    assert budget.bytes_in_last_day() == 100
    clock.now += 9 * DAY_S
    assert (budget.remaining_bytes(), budget.bytes_in_last_day()) == (2400, 0)


def test_a_clock_that_is_set_back_neither_refills_nor_stops_the_budget():
    budget = WriteBudget(2400, clock := Clock())
    budget.spend(2400)
    clock.now -= 365 * DAY_S
    assert budget.remaining_bytes() == 0
    clock.now += DAY_S / 24
    assert budget.remaining_bytes() == 100


def test_a_restart_continues_the_budget_and_a_lower_one_starts_without_debt(tmp_path):
    wear = disk_wear(tmp_path, clock := Clock(), disk_write_budget="8GiB")
    wear.budget.spend(8 * GiB)
    wear.close()
    clock.now += DAY_S / 4
    status = disk_wear(tmp_path, clock, disk_write_budget="8GiB").status()["disk_wear"]
    assert (status["budget_left_bytes"], status["written_bytes"]) == (2 * GiB, 8 * GiB)
    status = disk_wear(tmp_path, clock, disk_write_budget="1GiB").status()["disk_wear"]
    assert status["budget_left_bytes"] == GiB // 4


@pytest.mark.parametrize("content", [b"", b"\xff{", b'{"spent_bytes": "much"}'])
def test_a_damaged_history_is_logged_and_the_node_starts(tmp_path, content, caplog):
    (tmp_path / "disk-writes.json").write_bytes(content)
    assert disk_wear(tmp_path, Clock(), disk_write_budget="1GiB").budget.remaining_bytes() == GiB
    assert "the write budget starts full" in caplog.text


def test_drive_writes_are_counted_against_each_drive_once_and_not_against_disk_size(tmp_path):
    usage = os.statvfs(ROOT)
    size_bytes = usage.f_blocks * usage.f_frsize
    assert drive_bytes([ROOT, ROOT / "docs"]) == size_bytes
    assert drive_bytes([ROOT, Path("/dev/shm")]) == 2 * size_bytes  # It gets half of the writes.
    assert disk_wear(tmp_path, Clock()).budget.bytes_per_day == size_bytes
    wear = disk_wear(tmp_path, Clock(), disk_write_budget="3 DWPD")
    wear.budget.spend(2 * size_bytes)
    assert wear.status()["disk_wear"] == {
        "written_bytes": 2 * size_bytes,
        "drive_bytes": size_bytes,
        "dwpd": 2,
        "rated_dwpd": 3,
        "budget_bytes": 3 * size_bytes,
        "budget_left_bytes": size_bytes,
    }


def test_a_dead_drive_takes_only_its_own_share_from_the_budget(tmp_path):
    assert drive_bytes([ROOT, tmp_path / "dead"]) == drive_bytes([ROOT])
    assert disk_wear(tmp_path, Clock(), disk=tmp_path / "dead").budget.bytes_per_day == GiB


def test_there_is_no_limit_on_a_file_system_in_memory_or_on_request(tmp_path):
    assert disk_wear(tmp_path, Clock(), disk="/dev/shm").budget.bytes_per_day is None
    assert disk_wear(tmp_path, Clock(), disk_write_budget="unlimited").budget.bytes_per_day is None


@pytest.mark.parametrize("value", ["3", "0", "0dwpd", "-1dwpd", "dwpd", "none", "1e9dwpd", True])
def test_a_bad_budget_is_refused_with_examples(value):
    with pytest.raises(SettingsError, match=r"disk_write_budget.*1dwpd.*4TB.*unlimited"):
        load_settings({"disk_write_budget": value}, env={})


@pytest.mark.parametrize(
    ("budget", "dwpd", "remedy"),
    [
        ("unlimited", 0.9, None),
        ("unlimited", 1.1, "Set --disk-write-budget"),
        ("1PiB", 1.1, "Set --disk-write-budget"),
        ("1dwpd", 1.9, None),
        ("3dwpd", 3, None),
        ("1dwpd", 2.1, "Drain or restart"),
    ],
)
def test_doctor_reports_writes_beyond_the_drives_rating(tmp_path, budget, dwpd, remedy):
    wear = disk_wear(tmp_path, Clock(), disk_write_budget=budget)
    wear.budget.spend(int(dwpd * drive_bytes([ROOT])))
    findings = list(pool_checks.wear({"node": "a", **wear.status()}))
    assert [each.level for each in findings] == (["fault"] if remedy else [])
    assert all(each.remedy.startswith(remedy) for each in findings)
