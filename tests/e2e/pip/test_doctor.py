"""Test `ascend-store doctor` on the CPU and on a fake NPU."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from ascend_store.cli.doctor import command, device_check
from ascend_store.cli.options import TargetOptions
from ascend_store.core.errors import StoreError
from ascend_store.worker import kv_cache
from ascend_store.worker.devices.cpu import CpuDevice
from tests.support.devices.fake_npu import FakeNpu
from tests.support.nodes import COMMAND

CPU = torch.device("cpu")


def run(*arguments, **options):
    return subprocess.run(
        [*COMMAND, "doctor", *arguments], capture_output=True, text=True, **options
    )


def test_the_device_is_checked_on_a_node_that_is_gone_afterwards(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path_factory.mktemp("d")))
    monkeypatch.setenv("ASCEND_STORE_BACKEND", "redis://127.0.0.1:1")  # The check must ignore this.
    result = run("--device", "--size", "8MiB")
    assert result.returncode == 0, result.stderr
    assert re.search(r"Round trip +exact: 8 MiB", result.stdout)
    assert len(re.findall(r"GB/s, [\d.]+ of a plain copy", result.stdout)) == 3
    assert not list(folder.glob("ascend-store-*"))


def test_a_devices_findings_and_its_fault_are_given_as_json(monkeypatch, capsys):
    child = (
        "from ascend_store.cli.doctor.command import show; show('Load, other TP', 'fast'); exit(1)"
    )
    monkeypatch.setattr(command, "_CHECK", ("-c", child))
    assert not command.run(TargetOptions(as_json=True), "4MiB")
    versions, line, fault = json.loads(capsys.readouterr().out)["findings"]
    assert "torch 2." in versions["text"] and fault["level"] == "fault"
    assert (line["level"], line["check"], line["text"]) == ("ok", "Load, other TP", "fast")


@pytest.mark.parametrize("size", ["large", "1MiB"])
def test_a_bad_size_is_named(size):
    with pytest.raises(StoreError, match=f"--size is '{size}'"):
        command.check_device(size)


@pytest.mark.parametrize(
    ("child", "error"),
    [
        ("import time; time.sleep(60)", "hung"),
        ("import os; os.kill(os.getpid(), 9)", "crashed.*Killed"),
        ("raise SystemExit('why')", "failed"),
    ],
)
def test_a_device_check_that_crashes_or_hangs_raises_an_error(monkeypatch, child, error):
    monkeypatch.setattr(command, "_CHECK", ("-c", child))
    monkeypatch.setattr(command, "_TIMEOUT_S", 0.2 if error == "hung" else 60)
    with pytest.raises(StoreError, match=error):
        command.check_device("4MiB")


def test_doctor_reports_how_an_npu_copies_and_registers_host_memory(nodes, monkeypatch, capsys):
    fake = FakeNpu()
    device = fake.open()

    def open_device(groups, copy_threads):
        storage = groups[0][0].bytes.untyped_storage()
        fake.memory = [torch.empty(0, dtype=torch.uint8).set_(storage)]
        return device

    monkeypatch.setattr(kv_cache, "open_device", open_device)
    device_check.check(CPU, nodes.dir, 4 << 20)
    said = capsys.readouterr().out
    assert "a Triton kernel" in said and re.search(r"Pinned +[1-9][\d.]* MiB", said)
    assert not fake.errors


@pytest.mark.parametrize(
    ("load", "error"),
    [
        (lambda real, d, route, ids, at: real(d, route, ids[::-1].copy(), at), "blocks differ"),
        (lambda real, d, r, ids, at: [real(d, r, i, at) for i in (ids, ids - 1)], "outside its"),
        (lambda *_: 1 / 0, "a load failed: copy_failed"),
    ],
)
def test_a_faulty_copy_is_found(nodes, monkeypatch, load, error):
    real = CpuDevice.load
    monkeypatch.setattr(CpuDevice, "load", lambda *args: load(real, *args))
    with pytest.raises(StoreError, match=error):
        device_check.check(CPU, nodes.dir, 4 << 20)


def test_a_missing_npu_is_not_taken_for_a_cpu(monkeypatch):
    module = SimpleNamespace(__spec__=True, npu=SimpleNamespace(is_available=lambda: False))
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    with pytest.raises(StoreError, match="finds no NPU"):
        device_check.find_device()
