"""Turns the settings into drivers for the lower tiers, and checks those settings."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ascend_store.backend.driver import Driver, Lanes, open_driver
from ascend_store.core.backend import Backend
from ascend_store.core.errors import SettingsError
from ascend_store.core.pages import Tier
from ascend_store.settings import Settings, format_size
from ascend_store.storage import disk

_MAX_DISK_LANES = 32


class _DiskDriver(Driver):
    def __init__(self, folders: Sequence[Path], size_bytes: int) -> None:
        self._folders, self._size_bytes = folders, size_bytes
        where = ", ".join(sorted(map(str, folders)))
        if len(folders) > 1:
            where = f"each of {where}"
        self.label = f"{format_size(size_bytes)} in {where}"

    def connect(self, timeout_s: float) -> Backend:
        if len(self._folders) > 1:
            return disk.DriveSet(self._folders, self._size_bytes, timeout_s)
        return disk.DiskBackend(self._folders[0], self._size_bytes)

    def lanes(self, num_lanes: int) -> Lanes:
        """Return four gets and four puts for each folder, so that some lanes keep a drive busy
        while others compute checksums. `num_lanes` is only for the backend.
        """
        count = min(4 * len(self._folders), _MAX_DISK_LANES)
        return Lanes(num_gets=count, num_puts=count)


def driver_of(tier: Tier, settings: Settings) -> Driver | None:
    """Return the driver for a lower tier, or None if the settings do not ask for that tier."""
    if tier is Tier.BACKEND:
        return open_driver(settings.backend) if settings.backend else None
    if not settings.disk or settings.disk_size is None:
        return None
    return _DiskDriver(settings.disk, settings.disk_size)


def checked_drivers(settings: Settings) -> dict[Tier, Driver]:
    """Return the driver of each configured lower tier.

    Raise `SettingsError` for any mistake that can be found without the network.
    """
    if (not settings.disk) != (settings.disk_size is None):
        raise SettingsError("settings disk and disk_size go together: give both, or neither")
    if settings.disk:
        disk.check_all(settings.disk, settings.tier_timeout)
    drivers = {
        tier: driver for tier in (Tier.DISK, Tier.BACKEND) if (driver := driver_of(tier, settings))
    }
    backend = drivers.get(Tier.BACKEND)
    _check_transfer(settings, backend)
    if settings.backend_memory and not (backend and backend.can_lend):
        raise SettingsError(
            "setting backend_memory needs a backend to which hosts contribute memory, such as "
            "Mooncake or Memcache"
        )
    return drivers


def bytes_to_lend(driver: Driver, settings: Settings, num_local_ranks: int) -> int:
    """Return how much memory a node with these settings contributes to the backend."""
    if not driver.can_lend or driver.needs_device:  # With a device, the ranks contribute.
        return 0
    size = settings.backend_memory
    return driver.memory_bytes * num_local_ranks if size is None else size


def direct_driver(settings: Settings, env: Mapping[str, str] = os.environ) -> Driver | None:
    """Return the backend's driver if these settings select direct transfer, or else None."""
    try:
        driver = open_driver(settings.backend, env) if settings.backend else None
    except SettingsError:
        if settings.transfer == "direct":
            raise
        return None  # With a served node, an engine needs neither the library nor its files.
    _check_transfer(settings, driver)
    is_chosen = settings.transfer == "auto" and driver is not None and driver.device_protocol
    return driver if is_chosen or settings.transfer == "direct" else None


def _check_transfer(settings: Settings, backend: Driver | None) -> None:
    if settings.transfer == "direct" and backend is None:
        raise SettingsError("setting transfer is direct, which needs the setting backend")
    if settings.transfer == "node" and backend is not None and backend.needs_device:
        raise SettingsError(
            f"setting transfer is node, but {backend.device_protocol} is bound to the device, "
            "which a node does not have; set transfer to direct, or use a host protocol such as tcp"
        )
