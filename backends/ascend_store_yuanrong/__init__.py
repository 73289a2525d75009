"""The backend for openYuanrong datasystem. Its manual is docs/guides/storage/yuanrong.md.

Each host runs a Yuanrong *worker*, which holds values in shared memory and fetches others from its
peers. `YuanrongDriver` reads the worker's address (`config`) and connects a `client` to it.
`servers` starts workers for trials and tests.
"""

from collections.abc import Mapping
from pathlib import Path

from ascend_store.backend import Backend, Driver, Lanes, Servers
from ascend_store.backend.addresses import join_host_port
from ascend_store.backend.servers import free_ports
from ascend_store.core.math import cdiv
from ascend_store_yuanrong.config import read_config
from ascend_store_yuanrong.servers import worker

__all__ = ["YuanrongDriver", "worker"]

_LANES_PER_PROCESS = 4


class YuanrongDriver(Driver):
    """The driver for `yuanrong://` URLs, and for vllm-ascend's Yuanrong configuration."""

    library = "yr"
    install = "pip install openyuanrong-datasystem"

    def __init__(self, address: str, env: Mapping[str, str]) -> None:
        self.config = read_config(address, env)
        self.label = f"yuanrong://{join_host_port(*self.config.worker)}"
        self.notes = self.config.notes

    def connect(self, timeout_s: float) -> Backend:
        from ascend_store_yuanrong.client import YuanrongBackend

        return YuanrongBackend(self.config, timeout_s)

    def lanes(self, num_lanes: int) -> Lanes:
        """Spread the gets over processes, since a get holds the GIL while it waits for a peer.

        A put copies its values without the GIL. Puts stay in the first process, which refreshes
        only the keys that it knows this host's worker to have.
        """
        num_processes = cdiv(num_lanes, _LANES_PER_PROCESS)
        return super().lanes(num_lanes)._replace(num_get_processes=num_processes)

    def connect_in_engine(self, timeout_s: float, device: int | None, lend_bytes: int) -> Backend:
        from ascend_store_yuanrong.client import YuanrongBackend

        backend = YuanrongBackend(self.config, timeout_s)
        backend.never_destroy()
        return backend

    @classmethod
    def servers(cls, folder: Path, host: str, memory_bytes: int) -> Servers:
        """Return two Yuanrong workers, which are not yet started.

        Each gets all of `memory_bytes` and not half, because a value stays on the worker through
        which it was put.
        """
        metastore, head, second = ((host, port) for port in free_ports(host, 3))
        members = [
            worker(folder, address, metastore, memory_bytes, is_head=address == head)
            for address in (head, second)
        ]
        return Servers(folder, f"yuanrong://{join_host_port(*head)}", members)
