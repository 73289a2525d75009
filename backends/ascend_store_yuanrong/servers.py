"""Starts Yuanrong workers for trials and tests, tuned to start quickly and use little disk."""

import os
import re
import subprocess
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from ascend_store.backend import Server
from ascend_store.backend.addresses import join_host_port
from ascend_store.core.errors import SettingsError

Address = tuple[str, int]

_FLAGS = {
    "add_node_wait_time_s": 0,
    "arena_per_tenant": 1,
    "enable_distributed_master": "false",  # a hash ring takes 5 s to form
    "enable_reconciliation": "false",
    "enable_worker_worker_batch_get": "true",
    "io_thread_nice": 0,
    "log_monitor": "false",
    "minloglevel": 1,
    "rocksdb_write_mode": "none",
    "sc_regular_socket_num": 0,
    "sc_stream_socket_num": 0,
}


class _Worker(Server):
    def start(self, folder: Path) -> None:
        (folder / self.name / "ready").unlink(missing_ok=True)  # left by a killed worker
        super().start(folder)


def worker(
    folder: Path,
    address: Address,
    metastore: Address,
    memory_bytes: int,
    *,
    is_head: bool,
    **flags: object,
) -> Server:
    """Return a worker that is not yet started. It must be started in `folder`.

    The head worker serves the cluster's metastore, so it must start first. `flags` are further
    command-line flags, which override the defaults here.
    """
    spec = find_spec("yr")
    if spec is None or not spec.submodule_search_locations:
        raise SettingsError("a Yuanrong worker needs: pip install openyuanrong-datasystem")
    package = Path(spec.submodule_search_locations[0], "datasystem")
    folder, name = folder.absolute(), f"worker-{address[1]}"
    ready = folder / name / "ready"
    own = {
        "worker_address": join_host_port(*address),
        "metastore_address": join_host_port(*metastore),
        "start_metastore_service": str(is_head).lower(),
        "shared_memory_size_mb": memory_bytes >> 20,
        "log_dir": folder / name / "log",
        "rocksdb_store_dir": folder / name / "db",
        "unix_domain_socket_dir": folder / name,
        "health_check_path": folder / name / "healthy",
        "ready_check_path": ready,
    }
    program, env = package / "datasystem_worker", {"LD_LIBRARY_PATH": str(package / "lib")}
    known = _known_flags(program, env)
    tuning = {flag: value for flag, value in _FLAGS.items() if flag in known}
    command: list[str | Path] = [program]
    command += [f"--{flag}={value}" for flag, value in (tuning | own | flags).items()]
    return _Worker(name, command, address, ready.exists, env)


def _known_flags(program: Path, env: Mapping[str, str]) -> set[str]:
    """Return the flags that this release of the worker has. It refuses any other flag."""
    usage = subprocess.run(
        [program, "--help"],
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    return set(re.findall(r"^\s*--?(\w+)", usage.stdout, re.MULTILINE))
