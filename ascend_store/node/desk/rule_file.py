"""The rules, kept where the node finds them when it starts. See docs/format.md."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash
from google.protobuf.message import DecodeError

from ascend_store.backend.threads import Threads
from ascend_store.compat import result_within
from ascend_store.core.errors import StoreError
from ascend_store.settings import Settings
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

_NAME = "rules.v1"
_MAGIC = b"ASRULES1"
_HEADER_BYTES = len(_MAGIC) + 8
_MAX_BYTES = 1 << 30
_READ_S = 5.0


def load(settings: Settings) -> list[pb.Rule]:
    """Of both copies. If there are only bad ones it raises, since rules would be forgotten.

    A disk that fails or stalls keeps no node from starting. It has its own record of the epochs.
    """
    copies, faults, threads = [], [], Threads(2, "rule-file")
    reads = {path: threads.submit(partial(_read, path)) for path in _paths(settings)}
    threads.close()
    for path, read in reads.items():
        try:
            copies.append(result_within(read, _READ_S))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            fault = f"cannot read {path}: {error.strerror or 'its disk does not answer'}"
            if path.parent == settings.disk:
                logger.warning("%s", fault)
            else:
                faults.append(fault)
        except DecodeError:
            faults.append(f"{path} is damaged")
    if faults and not copies:
        raise StoreError(
            f"{', and '.join(faults)}. It has this node's invalidations, quotas, pins, ages and "
            "switches. Restore it, or delete it and start again: the disk and the backend then "
            "give back the invalidations, and a fleet gives back all rules"
        )
    for fault in faults:
        logger.warning("%s; the rules are taken from the other copy", fault)
    return [rule for copy in copies for rule in copy]


def save(settings: Settings, rules: Iterable[pb.Rule]) -> None:
    """Each copy is replaced whole or not at all. Raises the first `OSError`, having tried both."""
    body = pb.ListRulesResponse(rules=rules).SerializeToString()
    errors = []
    for path in _paths(settings):
        try:
            _write(path, _header(body) + body)
        except OSError as error:
            errors.append(OSError(error.errno, error.strerror, str(path)))
    if errors:
        raise errors[0]


def _header(body: bytes) -> bytes:
    return _MAGIC + xxhash.xxh3_64_intdigest(body).to_bytes(8, "little")


def _read(path: Path) -> list[pb.Rule]:
    with path.open("rb") as file:
        size_bytes = min(os.fstat(file.fileno()).st_size, _MAX_BYTES)
        header, body = file.read(_HEADER_BYTES), file.read(size_bytes)
    if header != _header(body):
        raise DecodeError
    return list(pb.ListRulesResponse.FromString(body).rules)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    new = path.with_name(f"{_NAME}.new")
    try:
        with open(new, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)
    except OSError:
        with suppress(OSError):
            new.unlink()
        raise
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _paths(settings: Settings) -> list[Path]:
    """The disk's copy lasts as long as the pages that it rules."""
    return [folder / _NAME for folder in (settings.admin_dir, settings.disk) if folder]
