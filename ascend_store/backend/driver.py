"""A kind of backend, and how the setting `backend` finds it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from ascend_store.backend.servers import Servers
from ascend_store.core.backend import Backend
from ascend_store.core.errors import SettingsError

ENTRY_POINTS = "ascend_store.backends"


class Driver(ABC):
    """What an entry point names. Its module and its constructor must not import the library:
    they also run in engines and in the node, which that could hang or crash.
    """

    library: ClassVar[str]
    """The top-level module that must be installed."""
    install: ClassVar[str]
    """The command that installs it."""

    label: str
    """Names the store in logs and in `status`, so it holds no secret."""
    notes: tuple[str, ...] = ()
    """One line for each part of the configuration that is accepted and has no effect."""
    memory_bytes = 0
    """What the configuration says that each rank's host lends to the store."""
    device_protocol = ""
    """Names what binds the configuration to the device, if anything does. It selects direct
    transfer."""
    needs_device = False
    """Whether only a process with a device can move data or lend. `connect` then gives a client
    that is only asked `exists`."""
    uses_host_nic = False
    """Whether the library registers memory with an RDMA card of the host. Such a card cannot use
    memory that an NPU's driver allocates, so a rank's staging is then ordinary memory."""
    link_setup_s = 0.0
    """How long the library may spend on its first call to each peer. A rank adds this to its
    deadline for a call."""

    @abstractmethod
    def __init__(self, address: str, env: Mapping[str, str]) -> None:
        """`address` is a URL, or the bare name for the product's own configuration.

        Raises `SettingsError`. It reads files, and touches no network.
        """

    @abstractmethod
    def connect(self, timeout_s: float) -> Backend:
        """A client that lends no memory. `timeout_s` is for the library's own timeouts."""

    def connect_in_engine(self, timeout_s: float, device: int | None, lend_bytes: int) -> Backend:
        """For direct transfer, on a thread that has that device. The process is not ours to change.

        `lend_bytes` is 0 unless `needs_device`.
        """
        return self.connect(timeout_s)

    def bytes_lent_by_rank(self, wanted_bytes: int) -> int:
        """Return how much the calling rank can lend. `connect_in_engine` is given the result."""
        return wanted_bytes

    can_lend: ClassVar[bool] = False

    def lend(self, size_bytes: int, on_lent: Callable[[int], None]) -> None:
        """Lend memory to the store for as long as this process lives. It never returns.

        `on_lent` is told the size, once the store has it.
        """
        raise NotImplementedError

    @classmethod
    def servers(cls, folder: Path, host: str, memory_bytes: int) -> Servers:
        """The real servers of a small store on that address, not yet started."""
        raise SettingsError(f"{cls.__name__} cannot start servers of its own")

    @classmethod
    def trial_servers(cls, folder: Path, memory_bytes: int) -> Servers:
        """Return the servers for `ascend-store backend up`, which other hosts must not reach.

        `folder` is private to the user, so it can hold a password.
        """
        return cls.servers(folder, "127.0.0.1", memory_bytes)


def find_driver(name: str) -> type[Driver]:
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
    """The scheme `redis+cluster` names the backend `redis`."""
    scheme = address.partition(":")[0].partition("+")[0]
    try:
        return find_driver(scheme)(address, env)
    except SettingsError as error:
        raise SettingsError(f"setting backend: {error}") from None
