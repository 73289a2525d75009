"""Keeps the rule files up to date, and restores the state folder if it is deleted."""

import errno
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from ascend_store.core.errors import StoreError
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
"""How long an operator's change waits for the rule file in the state folder to be written.

It is long because the fsync also waits for the disk tier's writes.
"""
_SPARE_TIMEOUT_S = 3.0
"""How long an operator's change waits for the spare copies of the rule file to be written, after
the primary copy in the state folder has been written.
"""
_CLOSE_TIMEOUT_S = 5.0
_CHECK_INTERVAL_S = 1.0
"""How often to check that a rule file still exists, or to retry a write that failed."""
_WRITE_INTERVAL_S = 0.25
"""The shortest time between two writes of a rule file, unless a caller waits for the write."""


class RecordError(StoreError):
    """The rules could not be written to the state folder."""


class _RuleFileWriter:
    """Writes the copy of the rule file in one folder.

    Each writer has its own thread, so that a stalled disk does not delay the other copies.
    """

    def __init__(self, folder: Path, prepare: Callable[[], None], disk: Sequence[Path]) -> None:
        """Create the writer of the rule file in `folder`.

        `prepare` is called before each write. It must create the folder if it is missing, and raise
        if the node may not write there. `disk` has the disk tier's folders, from which pages are
        deleted if the file system is full.
        """
        self.folder = folder
        self.written_version = 0
        self.tried_version = 0
        self.error = ""
        """Why the last attempt to write the file failed. It is empty if that attempt succeeded."""
        self.is_lost = False
        """True if the file or its folder has been deleted and could not be restored."""
        self._prepare = prepare
        self._disk = disk
        self._thread = Threads(1, "rule-file")
        self._attempt: tuple[int, Future[None]] | None = None
        self._attempt_started_at = -_CHECK_INTERVAL_S

    def tick(self, version: int, content: Callable[[], bytes], is_urgent: bool) -> None:
        """Collect the result of the write in progress, and start the next write if one is due.

        `version` rises with each change of the rules, and `content` returns the encoded file. With
        `is_urgent`, a new version is written at once.
        """
        if self._attempt is not None:
            if not self._attempt[1].done():
                return
            self._finish(*self._attempt)
        interval_s = _CHECK_INTERVAL_S
        if version > self.tried_version:
            interval_s = 0.0 if is_urgent else _WRITE_INTERVAL_S
        now = time.monotonic()
        if now >= self._attempt_started_at + interval_s:
            self._attempt_started_at = now
            write = partial(self._write, content(), is_new=version > self.written_version)
            self._attempt = version, self._thread.submit(write)

    def _finish(self, version: int, attempt: Future[None]) -> None:
        self._attempt = None
        self.tried_version = version
        failure = attempt.exception()
        if failure is None:
            self.written_version = version
            self.error = ""
            return
        error = getattr(failure, "strerror", None) or str(failure)
        if error != self.error:
            logger.warning("cannot record the rules in %s: %s", self.folder, error)
        self.error = error

    def _write(self, content: bytes, is_new: bool) -> None:
        """Write the file if it is out of date or missing. This runs on the writer's thread.

        Empty `content` means that there has never been a rule, and then no file is made.
        """
        path = self.folder / rule_file.NAME
        is_missing = True
        try:
            with_room(self._prepare, self.folder, self._disk)
            is_missing = self.written_version > 0 and not path.exists()
            if content and (is_new or is_missing):
                with_room(partial(private_files.replace, path, content), self.folder, self._disk)
            is_missing = False
        finally:
            self.is_lost = is_missing


class RuleRecorder:
    """Writes all of the node's rules to files, so that they survive a restart.

    That includes the rules that an operator made, and the epochs that the node learnt elsewhere.

    The file in the state folder is the primary copy, and an operator's change fails unless it is
    written there. The copies in the admin folder and the disk's folders are spares. They help when
    the state folder is lost with its container, while one of those folders is a volume.
    """

    def __init__(self, settings: Settings, state: StateFolder, rules: RuleStore) -> None:
        self._rules = rules
        self._primary = _RuleFileWriter(state.path, partial(_reacquire, state), settings.disk)
        spares = [
            _RuleFileWriter(folder, _spare_preparer(settings, folder), settings.disk)
            for folder in rule_file.folders(settings)
            if folder != state.path
        ]
        self._writers = [self._primary, *spares]
        self._version = 1 if any(rules) else 0
        """A counter that rises with each change of the rules, to show which files are out of date.
        """
        self._urgent_version = 0
        self._encoded_version = 0
        self._encoded = b""
        rules.listeners.append(self._on_rule_changed)

    @property
    def fault(self) -> str:
        """An error message if the state folder was deleted and cannot be restored, or else "".

        In that case the node's next start would lack rules that had been recorded.
        """
        primary = self._primary
        if primary.is_lost and primary.error:
            return f"cannot restore the state folder {primary.folder}: {primary.error}"
        return ""

    def tick(self) -> None:
        """Start the writes that are due, and collect those that have ended. It never blocks."""
        for writer in self._writers:
            is_urgent = self._urgent_version > writer.tried_version
            writer.tick(self._version, self._content, is_urgent)

    def flush(self) -> Iterator[None]:
        """Start to write the current rules at once, and yield repeatedly until they are durably on
        disk. The caller must keep calling `tick` meanwhile, because that collects the writes'
        results.

        Raise `RecordError` if the primary copy, in the state folder, is not written in time.
        """
        version = self._start_urgent_write()
        deadline = time.monotonic() + RECORD_TIMEOUT_S
        while self._primary.tried_version < version and time.monotonic() < deadline:
            yield
        if self._primary.written_version < version:
            raise RecordError(self._primary.error or "its disk does not answer")
        deadline = time.monotonic() + _SPARE_TIMEOUT_S
        while not self._have_all_tried(version) and time.monotonic() < deadline:
            yield

    def close(self) -> None:
        """Write any unwritten changes of the rules, blocking for at most `_CLOSE_TIMEOUT_S`."""
        version = self._start_urgent_write()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        while not self._have_all_tried(version) and time.monotonic() < deadline:
            time.sleep(0.005)
            self.tick()

    def _start_urgent_write(self) -> int:
        """Start to write the present rules at once, and return their version."""
        if any(writer.error for writer in self._writers):
            self._version += 1  # Only the outcome of a fresh attempt counts.
        self._urgent_version = self._version
        self.tick()
        return self._urgent_version

    def _have_all_tried(self, version: int) -> bool:
        return all(writer.tried_version >= version for writer in self._writers)

    def _on_rule_changed(self, _: pb.Rule) -> None:
        self._version += 1

    def _content(self) -> bytes:
        if self._encoded_version != self._version:
            self._rules.forget_expired()
            self._encoded_version = self._version
            self._encoded = rule_file.encode(self._rules)
        return self._encoded


def _spare_preparer(settings: Settings, folder: Path) -> Callable[[], None]:
    """Return a function that creates and checks `folder`, so that a spare copy of the rule file can
    be written there. `folder` is the admin folder or a folder of the disk tier, and the function
    also locks the latter.
    """
    if folder == settings.admin_dir:
        return partial(prepare_admin, folder)
    lock = private_files.Lock(folder, is_folder=True)

    def prepare_disk() -> None:
        private_files.make_folders(folder)
        rule_file.claim_disk(lock)

    return prepare_disk


def _reacquire(state: StateFolder) -> None:
    if not state.acquire():
        raise OSError(errno.EBUSY, "another node has taken it")
