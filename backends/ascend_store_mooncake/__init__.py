"""The backend for Mooncake Store. Its manual is docs/guides/storage/mooncake.md.

A Mooncake store has a *master*, which keeps the metadata, and *owners*, which contribute the memory
segments that hold the values. `MooncakeDriver` reads the configuration (`config`, and `hixl` for
the protocol `ascend`), and creates either a `client` or an `owner`. Both start the library through
`library`. `ports` closes the TCP port through which the library would expose a client's memory.
"""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ascend_store.backend import Backend, Driver, Lanes, Server, Servers
from ascend_store.backend.addresses import is_ipv6, join_host_port
from ascend_store.backend.npu_series import NpuSeries, npu_series
from ascend_store.backend.servers import free_ports
from ascend_store.core.errors import SettingsError
from ascend_store.core.math import cdiv
from ascend_store_mooncake import owner
from ascend_store_mooncake.client import MooncakeBackend
from ascend_store_mooncake.config import ASCEND, PEER_TO_PEER, read_config
from ascend_store_mooncake.hixl import RESOURCE_CONFIG, read_hixl_config
from ascend_store_mooncake.library import (
    INSTALL,
    METADATA_ONLY,
    TUNING,
    USE_IPV6,
    environment_in_engine,
    set_environment,
)

_TCP_LANES_PER_PROCESS = 4
"""Over TCP, one client has one I/O thread, and four connections to each owner."""


class MooncakeDriver(Driver):
    """The driver for `mooncake://` URLs, and for the file that `MOONCAKE_CONFIG_PATH` names."""

    library = "mooncake"
    install = INSTALL
    can_lend = True

    def __init__(self, address: str, env: Mapping[str, str]) -> None:
        self.config = read_config(address, env)
        self._env = dict(env)
        master = self.config.master_server_address
        self.label = f"mooncake+{master}" if "://" in master else f"mooncake://{master}"
        self.notes = self.config.notes
        self.memory_bytes = self.config.global_segment_size
        self.needs_device = self.config.protocol == ASCEND
        self.device_protocol = "Mooncake's protocol ascend" if self.needs_device else ""
        self._hixl = read_hixl_config(env) if self.needs_device else None
        if self._hixl is None:
            self.uses_host_nic = self.config.protocol != "tcp"
        else:
            self.uses_host_nic = self._hixl.uses_host_nic
            self.link_setup_s = self._hixl.connect_timeout_s

    def connect(self, timeout_s: float) -> Backend:
        set_environment(self.config, self._env, timeout_s)
        config = replace(self.config, protocol=METADATA_ONLY) if self.needs_device else self.config
        return MooncakeBackend(config, timeout_s)

    def lanes(self, num_lanes: int) -> Lanes:
        lanes = super().lanes(num_lanes)
        if self.config.protocol != "tcp":
            return lanes
        num_processes = cdiv(num_lanes, _TCP_LANES_PER_PROCESS)
        return lanes._replace(num_get_processes=num_processes, num_put_processes=num_processes)

    def connect_in_engine(self, timeout_s: float, device: int | None, lend_bytes: int) -> Backend:
        """Connect to Mooncake from inside an engine's rank, and contribute a segment of
        `lend_bytes`.

        `device` is unused, because the library takes the calling thread's current device.
        """
        store_env = {}
        if self._hixl is not None and npu_series() in (NpuSeries.A2, NpuSeries.A3):
            store_env[RESOURCE_CONFIG] = self._hixl.for_a2_and_a3()
        with environment_in_engine(self.config, self._env, timeout_s, store_env):
            return MooncakeBackend(self.config, timeout_s, lend_bytes)

    def lend(self, size_bytes: int, on_lent: Callable[[int], None]) -> None:
        set_environment(self.config, self._env, owner.TIMEOUT_S)
        owner.lend(owner.join(self.config), self.config, size_bytes, on_lent)

    @classmethod
    def servers(cls, folder: Path, host: str, memory_bytes: int) -> Servers:
        port, metrics_port, owner_port = free_ports(host, 3)
        master_address = join_host_port(host, port)
        master = [
            _program("mooncake_master"),
            f"--rpc_address={host}",
            f"--rpc_port={port}",
            f"--metrics_host={host}",
            f"--metrics_port={metrics_port}",
        ]
        standalone = [
            _program("mooncake_client"),
            f"--host={host}",
            f"--port={owner_port}",
            f"--master_server_address={master_address}",
            f"--metadata_server={PEER_TO_PEER}",
            "--protocol=tcp",
            f"--global_segment_size={memory_bytes}",
        ]
        owner_env = {name: os.environ.get(name, value) for name, value in TUNING.items()}
        if is_ipv6(host):
            owner_env[USE_IPV6] = "1"
        members = [
            Server("mooncake_master", master, (host, port)),
            Server("mooncake_client", standalone, (host, owner_port), env=owner_env),
        ]
        return Servers(folder, f"mooncake://{master_address}", members)

    @classmethod
    def trial_servers(cls, folder: Path, memory_bytes: int) -> Servers:
        """Return a Mooncake master and a segment owner for a trial, which only this host can reach.

        The owner is our `loopback_owner`, because Mooncake's own program, `mooncake_client`, serves
        its memory on every address.
        """
        servers = super().trial_servers(folder, memory_bytes)
        master, standalone = servers.members
        command = [sys.executable, "-m", f"{__name__}.loopback_owner", servers.url]
        command += map(str, (memory_bytes, *standalone.address))
        return replace(servers, members=[master, Server("owner", command, standalone.address)])


def _program(name: str) -> str:
    """Return the path of a program that ships with Mooncake's Python package, so that the program
    has the same version as the library.

    Also make the program executable, because some wheels omit the execute bit.
    """
    spec = find_spec(MooncakeDriver.library)
    if spec is None or spec.origin is None:
        raise SettingsError(f"the backend mooncake needs its library: {INSTALL}")
    path = Path(spec.origin).with_name(name)
    try:
        if not os.access(path, os.X_OK):
            path.chmod(path.stat().st_mode | 0o111)
    except OSError as error:
        raise SettingsError(f"cannot make {path} executable: {error.strerror}") from None
    return str(path)
