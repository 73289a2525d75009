"""The backend for Memcache (Ascend MemCache). Its manual is docs/guides/storage/memcache.md.

A Memcache store has a *MetaService*, which keeps the metadata, and clients, some of which
contribute the memory that holds the values. `MemcacheDriver` reads the configuration (`config`),
starts the library (`library`), and wraps it in a `client`. `meta_service` runs a MetaService for
trials and tests.
"""

import logging
import math
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from ascend_store.backend import Backend, Driver, Server, Servers
from ascend_store.backend.addresses import join_host_port
from ascend_store.backend.npu_series import NpuSeries, npu_series
from ascend_store.backend.servers import free_ports
from ascend_store.settings import format_size
from ascend_store_memcache.client import MemcacheBackend
from ascend_store_memcache.config import read_config
from ascend_store_memcache.library import open_store

logger = logging.getLogger(__name__)

_STANDALONE_ON_A3 = (
    "on Atlas A3 its memory must come from a standalone LocalService that starts before the engine"
)


class MemcacheDriver(Driver):
    """The driver for `memcache://` URLs, and for the file that `MMC_LOCAL_CONFIG_PATH` names."""

    library = "memcache_hybrid"
    install = "pip install 'memcache-hybrid>=1.3'"
    can_lend = True

    def __init__(self, address: str, env: Mapping[str, str]) -> None:
        self.config = read_config(address, env)
        self.label = "memcache://" + self.config.meta_service.netloc
        self.notes = self.config.notes
        self.memory_bytes = self.config.dram_bytes
        if protocol := self.config.device_protocol:
            self.device_protocol, self.needs_device = f"Memcache's protocol {protocol}", True
        self.uses_host_nic = self.config.uses_host_nic

    def connect(self, timeout_s: float) -> Backend:
        values = self.config.for_client(math.ceil(timeout_s))
        moves_data = not self.needs_device
        store = open_store(self.config, values, timeout_s, moves_data=moves_data)
        return MemcacheBackend(store, self.config.uses_tcp)

    def bytes_lent_by_rank(self, wanted_bytes: int) -> int:
        if npu_series() is not NpuSeries.A3:
            return self._within_limit(wanted_bytes)
        if wanted_bytes or self.config.hbm_bytes:
            logger.warning("this rank contributes no memory to Memcache: %s", _STANDALONE_ON_A3)
        return 0

    def connect_in_engine(self, timeout_s: float, device: int | None, lend_bytes: int) -> Backend:
        is_a3 = self.needs_device and npu_series() is NpuSeries.A3
        if is_a3:
            values = self.config.for_client(math.ceil(timeout_s))
        else:
            values = self.config.for_rank(math.ceil(timeout_s), lend_bytes)
        store = open_store(self.config, values, timeout_s, device=device or 0, in_engine=True)
        backend = MemcacheBackend(store, self.config.uses_tcp)
        if is_a3:
            backend.refusal = f"it is full, or has no memory: {_STANDALONE_ON_A3}"
        return backend

    def lend(self, size_bytes: int, on_lent: Callable[[int], None]) -> None:
        values = self.config.for_lender(size_bytes := self._within_limit(size_bytes))
        self._lender = open_store(self.config, values, timeout_s=10)
        on_lent(size_bytes)
        threading.Event().wait()

    def _within_limit(self, size_bytes: int) -> int:
        if size_bytes > self.config.max_dram_bytes:
            logger.warning(
                "contributing %s to Memcache, not %s: max.dram.size is the limit for one process",
                format_size(self.config.max_dram_bytes),
                format_size(size_bytes),
            )
        return min(size_bytes, self.config.max_dram_bytes)

    @classmethod
    def servers(cls, folder: Path, host: str, memory_bytes: int) -> Servers:
        """Return Memcache's metadata server (the MetaService), not yet started, and the URL for it.
        The URL tells each node to contribute `memory_bytes`, because that server holds no values
        itself.
        """
        ports = free_ports(host, 3)
        meta, config_store, metrics = (join_host_port(host, port) for port in ports)
        command = [sys.executable, "-m", f"{__name__}.meta_service", meta, config_store, metrics]
        url = (
            f"memcache://{meta}?config_store_url=tcp://{config_store}&protocol=host_tcp"
            f"&hcom_url=tcp://{join_host_port(host, 7000)}&dram.size={memory_bytes}"
        )
        return Servers(folder, url, [Server("meta-service", command, (host, ports[0]))])
