"""A third party's backend, which writes into a get's range after it has returned."""

import os
import threading
import time
from pathlib import Path

from ascend_store.backend import Backend, Driver, Result


class Unruly(Backend):
    def __init__(self, folder):
        self._folder = folder

    def _exists(self, keys):
        return [Result.OK if (self._folder / key).exists() else Result.MISSING for key in keys]

    def _put(self, items):
        for item in items:
            (self._folder / item.key).write_bytes(item.view())
        return [Result.OK] * len(items)

    def _get_into(self, items):
        if (fault := self._folder / "fault").exists():
            how = fault.read_text()
            threading.Thread(target=self._scribble, args=(items,)).start()
            if how == "crashes":
                os.abort()
            time.sleep(600 * (how == "hangs"))
            return [Result[how]] * len(items)
        for item in items:
            item.view()[:] = (self._folder / item.key).read_bytes()
        return [Result.OK] * len(items)

    def _remove(self, keys):
        return [Result.OK] * len(keys)

    def _scribble(self, items):
        while True:
            time.sleep(0.002)
            for item in items:
                item.view()[:] = b"!" * item.size_bytes


class UnrulyDriver(Driver):
    library, install, label = "os", "", "unruly"

    def __init__(self, address, env):
        self._folder = Path(address.removeprefix("unruly://"))

    def connect(self, timeout_s):
        return Unruly(self._folder)
