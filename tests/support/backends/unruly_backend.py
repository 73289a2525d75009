"""A third party's backend, which writes into a get's range after it has returned.

Its values are files. The file `fault` says how gets of pages go wrong, and `fault-put` how puts do.
The file `link` has the seconds that a get takes for each page, on a link that all clients share.
"""

import fcntl
import os
import threading
from contextlib import suppress
from pathlib import Path

from ascend_store.backend import Backend, Driver, Result

ENTRY_POINT = (
    "[ascend_store.backends]\nunruly = tests.support.backends.unruly_backend:UnrulyDriver\n"
)


def install(folder):
    """Install this backend's entry point, and return the environment that finds it."""
    (package := folder / "unruly-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: unruly\nVersion: 1\n")
    (package / "entry_points.txt").write_text(ENTRY_POINT)
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[3]}"}


class Unruly(Backend):
    is_over = threading.Event()
    """Setting this ends the hung calls and the late writes in this process."""

    def __init__(self, folder):
        self._folder, self._is_over = folder, self.is_over
        self._spared = set()  # sound values, which a faulty get made look damaged

    def _exists(self, keys):
        return [Result.OK if (self._folder / key).exists() else Result.MISSING for key in keys]

    def _put(self, items):
        if how := self._fault("fault-put"):
            self._is_over.wait(600 * (how == "hangs"))
            return [Result.__members__.get(how, Result.FAILED)] * len(items)
        for item in items:
            (new := self._folder / f"new-{os.getpid()}-{threading.get_ident()}").write_bytes(
                item.view()
            )
            new.rename(self._folder / item.key)
        return [Result.OK] * len(items)

    def _get_into(self, items):
        if (how := self._fault("fault")) and items[0].size_bytes > 16 << 10:
            self._spared.update(item.key for item in items)
            threading.Thread(target=self._scribble, args=(items,), daemon=True).start()
            if how == "crashes":
                os.abort()
            self._is_over.wait(600 * (how == "hangs"))
            return [Result[how]] * len(items)
        if (page_s := self._fault("link")) and items[0].size_bytes > 16 << 10:
            with (self._folder / "link").open() as link:
                fcntl.flock(link, fcntl.LOCK_EX)
                self._is_over.wait(float(page_s) * len(items))
        return [self._fill(item) for item in items]

    def _fill(self, item):
        try:
            value = (self._folder / item.key).read_bytes()
        except FileNotFoundError:
            return Result.MISSING
        if not value:  # listed, and lost
            return Result.MISSING
        item.view()[:] = value
        return Result.OK

    def _remove(self, keys):
        for key in set(keys) - self._spared:
            (self._folder / key).unlink(missing_ok=True)
        return [Result.OK] * len(keys)

    def _fault(self, name):
        with suppress(FileNotFoundError):
            return (self._folder / name).read_text()

    def _scribble(self, items):
        while not self._is_over.wait(0.002):
            for item in items:
                item.view()[:] = b"!" * item.size_bytes


class Registering(Unruly):
    """Moves only registered memory, as RDMA does. It lists each region's size in the file
    `registered`. The file `fault-register` says how the registration of over 1 MiB goes wrong.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self._regions = []

    def register(self, address, size_bytes):
        if size_bytes > 1 << 20 and (how := self._fault("fault-register")):
            self._is_over.wait(600 * (how == "hangs"))
            raise OSError("cannot lock that much memory")
        self._regions.append(range(address, address + size_bytes))
        with (self._folder / "registered").open("a") as file:
            print(size_bytes, file=file)

    def _put(self, items):
        return super()._put(self._checked(items))

    def _get_into(self, items):
        return super()._get_into(self._checked(items))

    def _checked(self, items):
        for _, start, size_bytes in items:
            assert any(start in each and start + size_bytes <= each.stop for each in self._regions)
        return items


class MetadataOnly(Unruly):
    def register(self, *_):
        os.abort()

    _put = _get_into = register


class UnrulyDriver(Driver):
    library, install, label = "os", "", "unruly"

    def __init__(self, address, env):
        scheme, _, folder = address.partition("://")
        self._folder, self.needs_device = Path(folder), scheme == "unruly+device"
        self._client = {"unruly+device": MetadataOnly, "unruly+rdma": Registering}.get(
            scheme, Unruly
        )
        self.device_protocol = "its link" * self.needs_device

    can_lend = True

    def lend(self, size_bytes, on_lent):
        on_lent(size_bytes)
        threading.Event().wait()

    def connect(self, timeout_s):
        threading.Event().wait(600 * (self._folder / "silent").exists())
        return self._client(self._folder)

    def connect_in_engine(self, timeout_s, device, lend_bytes):
        if (self._folder / "absent").exists():
            raise ConnectionError("nobody is there")
        return Unruly(self._folder)
