"""Keeps the rule files up to date, and restores the state folder if it is deleted."""

import errno
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from ascend_store.admin.handlers.task import Task, Yield
from ascend_store.admin.messages import RpcError
from ascend_store.ipc.socket_dir import prepare_admin
from ascend_store.rules import rule_file
from ascend_store.rules.state_folder import StateFolder
from ascend_store.rules.store import RuleStore
from ascend_store.settings import Settings
from ascend_store.storage.disk.reclaim import with_room
from ascend_store.utils import private_files
from ascend_store.utils.threads import Threads
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

RECORD_TIMEOUT_S = 20.0
"""An fsync waits for the disk tier's own writes."""
_SPARE_TIMEOUT_S = 3.0
"""How long a change that the state folder has recorded waits for the other copies."""
_CLOSE_S = 5.0
_CHECK_INTERVAL_S = 1.0
_WRITE_INTERVAL_S = 0.25


class _Copy:
    """One rule file. It has a thread of its own, so that a disk that stalls holds up no other."""

    def __init__(self, folder: Path, prepare: Callable[[], None], disk: Path | None) -> None:
        """`prepare` creates the folder if it is missing, and raises if it may not be written."""
        self.folder = folder
        self.written_version = self.tried_version = 0
        self.error = ""
        """Why the last attempt failed, if it did."""
        self.is_lost = False
        """Something that was there has been deleted, and cannot be restored."""
        self._prepare, self._disk = prepare, disk
        self._thread = Threads(1, "rule-file")
        self._attempt: tuple[int, Future[None]] | None = None
        self._started_at = -_CHECK_INTERVAL_S

    def tick(self, version: int, content: Callable[[], bytes], is_urgent: bool) -> None:
        if self._attempt is not None:
            if not self._attempt[1].done():
                return
            self._finish(*self._attempt)
        pause_s = _CHECK_INTERVAL_S
        if version > self.tried_version:
            pause_s = 0.0 if is_urgent else _WRITE_INTERVAL_S
        if (now := time.monotonic()) >= self._started_at + pause_s:
            self._started_at = now
            keep = partial(self._keep, content(), is_new=version > self.written_version)
            self._attempt = version, self._thread.submit(keep)

    def _finish(self, version: int, attempt: Future[None]) -> None:
        self._attempt, self.tried_version = None, version
        if (failure := attempt.exception()) is None:
            self.written_version, self.error = version, ""
            return
        error = getattr(failure, "strerror", None) or str(failure)
        if error != self.error:
            logger.warning("cannot record the rules in %s: %s", self.folder, error)
        self.error = error

    def _keep(self, content: bytes, is_new: bool) -> None:
        """This runs on the copy's thread. With no `content` there is no rule yet, and no file."""
        path, is_missing = self.folder / rule_file.NAME, True
        try:
            with_room(self._prepare, self.folder, self._disk)
            is_missing = self.written_version > 0 and not path.exists()
            if content and (is_new or is_missing):
                with_room(partial(private_files.replace, path, content), self.folder, self._disk)
            is_missing = False
        finally:
            self.is_lost = is_missing


class RuleRecorder:
    """Writes every rule that the node has, whether an operator made it or the node learnt it.

    The state folder's file is the record, and a change fails unless it is there. The copies in
    the admin folder and the disk's folder are spares, for a state folder that goes with its
    container while one of those is a volume.
    """

    def __init__(self, settings: Settings, state: StateFolder, rules: RuleStore) -> None:
        self._name, self._rules = settings.node_name, rules
        self._record = _Copy(state.path, partial(_keep_hold, state), settings.disk)
        self._spares = [
            _Copy(folder, _spare_preparer(settings, folder), settings.disk)
            for folder in rule_file.folders(settings)
            if folder != state.path
        ]
        self._version = int(any(rules))
        self._urgent_version = 0
        self._encoded = 0, b""
        rules.listeners.append(self._note_change)

    @property
    def fault(self) -> str:
        """Why the next start would lack what has been recorded, or "" if it would not."""
        record = self._record
        if record.is_lost and record.error:
            return f"cannot restore the state folder {record.folder}: {record.error}"
        return ""

    def tick(self) -> None:
        for copy in (self._record, *self._spares):
            copy.tick(self._version, self._content, self._urgent_version > copy.tried_version)

    def record(self, *_: object) -> Task[pb.Outcome]:
        """Answer a call of the admin process once all present rules would survive a power cut."""
        version, deadline = self._hurry(), time.monotonic() + RECORD_TIMEOUT_S
        while self._record.tried_version < version and time.monotonic() < deadline:
            yield Yield.WAIT
        if self._record.written_version < version:
            raise RpcError(
                "UNAVAILABLE",
                f"the change holds for now, but node {self._name} cannot record it: "
                f"{self._record.error or 'its disk does not answer'}",
            )
        deadline = time.monotonic() + _SPARE_TIMEOUT_S
        while not self._has_tried(version) and time.monotonic() < deadline:
            yield Yield.WAIT
        return pb.Outcome()

    def close(self) -> None:
        """Write what is still unwritten, and wait a short while for that."""
        version, deadline = self._hurry(), time.monotonic() + _CLOSE_S
        while not self._has_tried(version) and time.monotonic() < deadline:
            time.sleep(0.005)
            self.tick()

    def _hurry(self) -> int:
        """Start to write the present rules at once, and return their version."""
        if any(copy.error for copy in (self._record, *self._spares)):
            self._version += 1  # Only the outcome of a fresh attempt counts.
        self._urgent_version = self._version
        self.tick()
        return self._urgent_version

    def _has_tried(self, version: int) -> bool:
        return all(copy.tried_version >= version for copy in (self._record, *self._spares))

    def _note_change(self, _: pb.Rule) -> None:
        self._version += 1

    def _content(self) -> bytes:
        if self._encoded[0] != self._version:
            self._rules.forget_lapsed()
            self._encoded = self._version, rule_file.encode(self._rules)
        return self._encoded[1]


def _spare_preparer(settings: Settings, folder: Path) -> Callable[[], None]:
    if folder == settings.admin_dir:
        return partial(prepare_admin, folder)
    lock = private_files.Lock(folder, is_folder=True)

    def prepare_disk() -> None:
        private_files.make_folders(folder)
        rule_file.claim_disk(lock)

    return prepare_disk


def _keep_hold(state: StateFolder) -> None:
    if not state.acquire():
        raise OSError(errno.EBUSY, "another node has taken it")
