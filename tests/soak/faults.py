"""Inject faults into the site. The faults of one lane run in sequence, and the lanes overlap."""

import os
import random
import signal
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.soak.vitals import children_of
from tests.support.nodes import eventually

_FAULT_S = (0.2, 12)
"""From less than any deadline of the pool's to more than all of them."""
_CALM_S = (5, 35)
_PATIENCE_S = 120


class Faults:
    def __init__(self, site, seed, log):
        self._site, self._seed, self._log = site, seed, log
        self.lanes = [
            [self.backend_killed, self.backend_stopped, self.host_cut_off],
            [self.node_killed, self.node_stopped, self.disk_client_killed, self.disk_damaged],
            [self.engine_killed, self.engine_stopped],
        ]
        self.counts = Counter({fault.__name__: 0 for lane in self.lanes for fault in lane})
        self.spares_first_host = False
        """Each outage of the backend replaces its clients, and one must live to show a trend."""

    def inflict(self, lane, ending):
        draw = random.Random(f"{self._seed} {lane[0].__name__}")
        while True:
            for fault in draw.sample(lane, len(lane)):
                if ending.wait(draw.uniform(*_CALM_S)):
                    return
                if self.spares_first_host and fault in (self.backend_killed, self.backend_stopped):
                    continue
                # The first fault of each kind is long, so that even a short run hits every timeout.
                seconds = draw.uniform(*_FAULT_S) if self.counts[fault.__name__] else _FAULT_S[1]
                with fault(draw) as victim:
                    self._log(f"{fault.__name__.replace('_', ' ')}: {victim}, {seconds:.1f} s")
                    ending.wait(seconds)
                self.counts[fault.__name__] += 1

    @contextmanager
    def backend_killed(self, draw):
        """Kill the backend and damage the disks, since a load fails only if both lose a page."""
        self._site.backend.kill()
        for node in self._site.nodes:
            _damage(node, draw)
        yield self._site.backend.url
        self._site.backend.start()

    @contextmanager
    def backend_stopped(self, draw):
        self._site.backend.signal(signal.SIGSTOP)
        yield self._site.backend.url
        self._site.backend.signal(signal.SIGCONT)

    @contextmanager
    def host_cut_off(self, draw):
        host = self._site.hosts[self._either_host(draw)]
        with host.cut_off():
            yield f"host {host.number}"

    @contextmanager
    def node_killed(self, draw):
        node = self._site.nodes[1]
        capacity_bytes = node.status()["capacity_bytes"]
        orphans = psutil.Process(node.process.pid).children(recursive=True)
        self._when_busy(self._site.seats[2:], draw)
        node.kill()
        yield "host 2"
        node.serve(str(capacity_bytes))
        eventually(lambda: not any(map(_is_alive, orphans)), _PATIENCE_S)

    @contextmanager
    def node_stopped(self, draw):
        at = self._either_host(draw)
        self._when_busy(self._site.seats[2 * at :][:2], draw)
        with self._site.nodes[at].stalled():
            yield f"host {at + 1}"

    @contextmanager
    def disk_client_killed(self, draw):
        node = self._site.nodes[1]
        with suppress(psutil.NoSuchProcess):
            psutil.Process(eventually(lambda: children_of(node)["disk"], _PATIENCE_S)).kill()
        yield "host 2"

    @contextmanager
    def disk_damaged(self, draw):
        """Damage pages on a disk.

        The lookup still finds them, and the load must use the backend.
        """
        at = draw.randrange(2)
        num_files = _damage(self._site.nodes[at], draw)
        assert num_files, "nothing is on the disk"
        yield f"{num_files} files on host {at + 1}"

    @contextmanager
    def engine_killed(self, draw):
        seat = self._when_busy([seat for seat in self._site.seats if seat.is_mortal], draw)
        seat.kill()  # The engine's load thread starts its replacement.
        yield seat.name

    @contextmanager
    def engine_stopped(self, draw):
        seat = self._when_busy(self._site.seats, draw)
        processes = seat.engine.processes()
        for process in processes:
            process.suspend()
        yield seat.name
        for process in processes:
            process.resume()

    def _either_host(self, draw):
        return max(draw.randrange(2), self.spares_first_host)

    def _when_busy(self, seats, draw):
        """Wait until requests are running, which is when a fault tests the most."""
        seat = draw.choice([seat for seat in seats if not seat.was_killed.is_set()] or seats)
        seat.is_busy.wait(_PATIENCE_S)
        return seat


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _damage(node, draw):
    """Damage a quarter of the files on the node's disk, and return their number."""
    # Folders may be created or removed during the walk.
    walk = os.walk(node.env["ASCEND_STORE_DISK"])
    files = sorted(Path(top, n) for top, _, names in walk for n in names if n.startswith("as"))
    chosen = draw.sample(files, (len(files) + 3) // 4)
    for path in chosen:
        with suppress(FileNotFoundError), path.open("r+b") as file:
            file.seek(draw.randrange(max(1, path.stat().st_size)))
            file.write(draw.randbytes(4096))
    return len(chosen)
