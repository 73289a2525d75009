"""The base class of a backend's driver, and how the setting `backend` finds a driver."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar, NamedTuple

from ascend_store.backend.servers import Servers
from ascend_store.core.backend import Backend
from ascend_store.core.errors import SettingsError
from ascend_store.core.math import cdiv

ENTRY_POINTS = "ascend_store.backends"


class Lanes(NamedTuple):
    """How many gets and puts a node may have in flight to a store, and how many client processes
    share each kind. A *lane* is a thread that runs one such call at a time.
    """

    num_gets: int = 4
    num_puts: int = 2
    num_get_processes: int = 1
    num_put_processes: int = 1


class Driver(ABC):
    """The class that a backend's entry point names. It reads the configuration and connects.

    The driver's module and its constructor must not import the storage library. They also run in
    engines and in the node, which the library could hang or crash.
    """

    library: ClassVar[str]
    """The top-level module that must be installed."""
    install: ClassVar[str]
    """The command that installs `library`."""

    label: str
    """The store's name in logs and in `status`. It must not contain a secret."""
    notes: tuple[str, ...] = ()
    """One line for each part of the configuration that is accepted and has no effect."""
    memory_bytes = 0
    """How much memory each rank should contribute to the store, according to the storage product's
    own configuration, such as Mooncake's JSON file.
    """
    device_protocol = ""
    """The name of the store's configured transfer protocol, if only a process with an NPU or GPU
    can use that protocol. Otherwise it is "".

    If it is set, engines use direct transfer, because the node has no device.
    """
    needs_device = False
    """Whether only a process with an NPU or GPU can move data to and from the store, or contribute
    memory to it.

    If so, the pool calls only `exists` and `peek` on the client that `connect` returns, because
    those calls move no data.
    """
    uses_host_nic = False
    """Whether the library registers memory with an RDMA card of the host.

    Such a card cannot use memory that an NPU's driver allocates, so a rank's staging buffer is then
    ordinary memory.
    """
    link_setup_s = 0.0
    """How long the library may spend on its first call to each peer.

    A rank adds this time to its deadline for a call.
    """

    @abstractmethod
    def __init__(self, address: str, env: Mapping[str, str]) -> None:
        """Read the configuration, and raise `SettingsError` if it is wrong.

        `address` is a URL, or just the backend's name to use the product's own configuration. This
        may read files, but must not use the network.
        """

    @abstractmethod
    def connect(self, timeout_s: float) -> Backend:
        """Connect to the store, and return a client that contributes no memory to it. Use
        `timeout_s` to set the storage library's own timeouts.
        """

    def lanes(self, num_lanes: int) -> Lanes:
        """Return the lanes through which a node moves data to and from the store. `num_lanes` is
        the setting `backend_lanes`, which by default grows with the host's cores.

        Ask for more processes if the library has one I/O thread or holds the GIL. Each process
        calls `connect`, and the first makes all the calls that move no pages.
        """
        return Lanes(num_gets=num_lanes, num_puts=cdiv(num_lanes, 2))

    def connect_in_engine(self, timeout_s: float, device: int | None, lend_bytes: int) -> Backend:
        """Return a client for direct transfer. The calling thread has `device` as its device.

        This runs in an engine's process, so it must not change any process-wide state. `lend_bytes`
        is the memory to contribute, which is 0 unless `needs_device` is set.
        """
        return self.connect(timeout_s)

    def bytes_lent_by_rank(self, wanted_bytes: int) -> int:
        """Return how many of `wanted_bytes` the calling rank can contribute to the store as a
        segment.

        The result is passed to `connect_in_engine` as `lend_bytes`.
        """
        return wanted_bytes

    can_lend: ClassVar[bool] = False
    """Whether the store takes memory from its clients' hosts. If so, implement `lend`."""

    def lend(self, size_bytes: int, on_lent: Callable[[int], None]) -> None:
        """Contribute a segment of memory to the store, and block for as long as the process lives.

        Call `on_lent` with the size once the store has accepted the segment.
        """
        raise NotImplementedError

    @classmethod
    def servers(cls, folder: Path, host: str, memory_bytes: int) -> Servers:
        """Return the servers of a small store that listens on `host`. They are not yet started."""
        raise SettingsError(f"{cls.__name__} cannot start servers of its own")

    @classmethod
    def trial_servers(cls, folder: Path, memory_bytes: int) -> Servers:
        """Return the servers for `ascend-store backend up`, which other hosts must not reach.

        `folder` is private to the user, so it can hold a password.
        """
        return cls.servers(folder, "127.0.0.1", memory_bytes)


def find_driver(name: str) -> type[Driver]:
    """Return the driver class of a backend. Raise `SettingsError` if it is not installed."""
    known = entry_points(group=ENTRY_POINTS)
    if name.lower() not in known.names:
        raise SettingsError(
            f"there is no backend {name!r}; the backends are {', '.join(sorted(known.names))}"
        )
    driver: type[Driver] = known[name.lower()].load()
    if find_spec(driver.library) is None:
        raise SettingsError(f"the backend {name} needs its library: {driver.install}")
    return driver


def open_driver(address: str, env: Mapping[str, str] = os.environ) -> Driver:
    """Return the driver for the setting `backend`.

    The URL's scheme names the backend, up to a plus sign: `redis+cluster` selects `redis`.
    """
    scheme = address.partition(":")[0].partition("+")[0]
    try:
        return find_driver(scheme)(address, env)
    except SettingsError as error:
        raise SettingsError(f"setting backend: {error}") from None
