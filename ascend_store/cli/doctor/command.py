"""`ascend-store doctor`. The device is checked in a child, since a driver may hang or crash."""

import importlib.metadata
import importlib.util
import json
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from ascend_store.cli.doctor import pool_checks
from ascend_store.cli.doctor.pool_checks import Finding
from ascend_store.cli.options import Json, TargetOptions, parsed
from ascend_store.cli.render import output
from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.pool_client import node_control
from ascend_store.settings import default_dir, format_size, load_settings, parse_size
from ascend_store.utils import host_memory

_PACKAGES = ("ascend-store", "torch", "torch-npu", "triton", "vllm", "vllm-ascend")
_CHECK = ("-m", "ascend_store.cli.doctor.device_check")
_TIMEOUT_S = 55
_HASTY_PROBE_S = 10
"""Where a node is known to be silent, and would be waited for in vain."""
_LEAST_BYTES = 4 << 20
_LABEL_WIDTH = 16


def show(label: str, text: str) -> None:
    print(f"{label:<{_LABEL_WIDTH}}{text}", flush=True)


def run(target: TargetOptions, device_size: str | None) -> bool:
    """Whether all is well. With a size it checks the device, and else the pool."""
    if device_size is not None and not target.as_json:
        show("Versions", _versions().text)
        check_device(device_size)
        return True
    findings = [_versions(), *(_pool(target) if device_size is None else _device(device_size))]
    faults = sum(each.level == "fault" for each in findings)
    if target.as_json:
        found = [each._asdict() for each in findings]
        print(json.dumps({"ok": not faults, "findings": found}, indent=2))
        return not faults
    rows = []
    for level, check, text, remedy in findings:
        rows.append((level if level == "ok" else level.upper(), check, text))
        rows += [("", "", f"Remedy: {remedy}")] * bool(remedy)
    output.table(rows)
    print(f"\n{faults} fault{'s' * (faults > 1)} found." if faults else "\nNo fault found.")
    return not faults


def _versions() -> Finding:
    found = [
        f"Python {platform.python_version()} on Linux {platform.release()} ({platform.machine()})"
    ]
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return Finding("ok", "Versions", ", ".join(found))


def _pool(target: TargetOptions) -> Iterator[Finding]:
    from ascend_store.cli.doctor.vllm_servers import replaced_connectors
    from ascend_store.cli.remote import Remote  # `--device` needs no gRPC
    from ascend_store.client import AdminError

    where = "the node's folder"
    if not target.address:
        where = str(folder := load_settings({"dir": target.folder, "config": target.config}).dir)
        yield from replaced_connectors(folder)
        try:
            state = node_control.started_status(folder)
        except StoreError as error:
            remedy = "Start one with `ascend-store serve`, or give --dir the engines' folder."
            if not isinstance(error, node_control.NoNodeError):
                remedy = (
                    "Run this as the node's user. If the node hangs, `ascend-store stop` ends it."
                )
            yield Finding("fault", "Node", str(error), remedy)
            yield from _strays(folder)
            return
        yield _memory(state)
        if not state["engines"]:
            yield from _strays(folder)
    try:
        remote = Remote(target)
        answer = remote.collect("GetStatus", "nodes")
        known = remote.collect("ListNamespaces", "namespaces")["namespaces"]
        rules = remote.collect("ListRules", "rules")["rules"]
        counts = [state["counts"] for state in answer["nodes"]]
        can_explain = not all("features_failed.miss_analysis" in each for each in counts)
        summary = remote.call("SummarizeMisses") if can_explain else None
    except AdminError as error:
        if error.code == "UNAUTHENTICATED":
            raise
        remedy = "Check --address, --ca and --cert." if target.address else "See the node's log."
        yield Finding("fault", "Admin API", str(error), remedy)
        return
    nodes, probes = answer["nodes"], None
    try:
        prober = Remote(target, _HASTY_PROBE_S) if answer["unreached"] else remote
        probes = prober.call("ProbeTiers")["probes"]
    except AdminError as error:
        is_reader = error.code == "PERMISSION_DENIED"
        remedy = "Give an admin's token or certificate." if is_reader else "Try again."
        yield Finding("warning", "Admin API", f"no tier was probed: {error}", remedy)
    for state in nodes:
        yield from pool_checks.node(state, importlib.metadata.version("ascend-store"))
        yield from pool_checks.tiers(state, probes)
        yield from pool_checks.saves(state)
    yield from pool_checks.fleet(nodes, answer["unreached"])
    if not any(state["engines"] for state in nodes):
        remedy = f"If one runs, give it the connector, and set its ASCEND_STORE_DIR to {where}."
        yield Finding("warning", "Engines", "none is attached, so nothing new is stored", remedy)
    yield from pool_checks.engines(nodes)
    yield from pool_checks.switches(nodes, rules)
    yield from pool_checks.reserves(nodes, rules)
    yield from pool_checks.namespaces(nodes, known)
    if summary is not None:
        yield from pool_checks.misses(summary)


def _memory(state: Json) -> Finding:
    free, to_take = host_memory.free_memory(), state["capacity_bytes"] - state["resident_bytes"]
    text = f"{format_size(free)} is free, and the node has {format_size(to_take)} yet to take"
    if to_take > free:
        return Finding("fault", "Memory", text, "Restart it with less --memory, or free some.")
    return Finding("ok", "Memory", text)


def _strays(folder: Path) -> Iterator[Finding]:
    """Engines that were not told the folder use the default one."""
    if folder.resolve() != (default := default_dir()).resolve():
        with suppress(StoreError):
            if found := node_control.status(default)["engines"]:
                names = ", ".join(engine["name"] for engine in found)
                text = f"the node in {default}, and not one in {folder}, serves {names}"
                remedy = "Give the engines, the node and this command the same ASCEND_STORE_DIR."
                yield Finding("fault", "Folder", text, remedy)


def _device(size: str) -> Iterator[Finding]:
    with tempfile.TemporaryFile("w+") as lines:
        faults = []
        try:
            check_device(size, lines)
        except SettingsError:
            raise
        except StoreError as error:
            faults.append(Finding("fault", "Device", str(error)))
        lines.seek(0)
        for line in lines:
            yield Finding("ok", line[:_LABEL_WIDTH].strip(), line[_LABEL_WIDTH:].strip())
        yield from faults


def check_device(size: str, lines: IO[str] | None = None) -> None:
    size_bytes = parsed(parse_size, "--size", size)
    if size_bytes < _LEAST_BYTES:
        raise SettingsError(f"--size is {size!r}: one page takes 4MiB")
    if not importlib.util.find_spec("torch"):
        raise StoreError("the check needs torch: run it in the engine's environment")
    with tempfile.TemporaryDirectory(prefix="ascend-store-doctor-") as name:
        folder = Path(name, "pool")
        command = [sys.executable, *_CHECK, str(folder), str(size_bytes)]
        try:
            code = subprocess.run(command, stdout=lines, timeout=_TIMEOUT_S, check=False).returncode
        except subprocess.TimeoutExpired:
            raise StoreError(
                f"the check had not ended after {_TIMEOUT_S} s: it hung after the last line above, "
                "or --size is too large for this host"
            ) from None
        finally:
            with suppress(node_control.NoNodeError):
                node_control.stop(folder)
    if code < 0:
        raise StoreError(f"the check crashed after the last line above: {signal.strsignal(-code)}")
    if code:
        raise StoreError("the check of the device failed, for the reason above")
