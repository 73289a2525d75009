"""Reads and encodes the file that keeps the rules across restarts.

See docs/internals/stored-format.md.
"""

import errno
import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import xxhash
from google.protobuf.message import DecodeError

from ascend_store.compat import result_within
from ascend_store.core.errors import StoreError
from ascend_store.settings import Settings
from ascend_store.utils import private_files
from ascend_store.utils.threads import Threads
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

NAME = "rules.v1"
_MAGIC = b"ASRULES1"
_HEADER_BYTES = len(_MAGIC) + 8
_MAX_BYTES = 1 << 30
_READ_S = 5.0


def folders(settings: Settings) -> list[Path]:
    """Return each folder in which the node keeps a copy of the rule file."""
    named = (settings.state_dir, settings.admin_dir, *settings.disk)
    return list(dict.fromkeys(each for each in named if each))


def load(settings: Settings) -> list[pb.Rule]:
    """Read every copy of the rule file, and return all their rules, including duplicates.

    Raise `StoreError` if a copy is damaged or unreadable and no good copy exists, because rules
    would be lost. Two kinds of copy are skipped with only a warning, even then. One is a copy on a
    disk tier that fails or stalls, because that tier has its own record of the epochs. The other is
    a file that belongs to another user, which is never read.
    """
    paths = [each / NAME for each in folders(settings)]
    copies, faults, threads = [], [], Threads(len(paths), "rule-file")
    reads = {path: threads.submit(partial(_read_copy, settings, path)) for path in paths}
    threads.close()
    for path, read in reads.items():
        try:
            copies.append(result_within(read, _READ_S))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except private_files.ForeignFileError as error:
            logger.warning("ignoring %s, since %s", path, error.strerror)
        except OSError as error:
            fault = f"cannot read {path}: {error.strerror or 'its disk does not answer'}"
            if path.parent in settings.disk:
                logger.warning("%s", fault)
            else:
                faults.append(fault)
        except DecodeError:
            faults.append(f"{path} is damaged")
    if faults and not copies:
        raise StoreError(
            f"{', and '.join(faults)}. It has this node's invalidations, quotas, pins, "
            "maximum ages and switches. Restore it, or delete it and start again: the node then "
            "recovers the invalidations from the disk and the backend, and all rules from its fleet"
        )
    for fault in faults:
        logger.warning("%s; the rules are taken from another copy", fault)
    return [rule for copy in copies for rule in copy]


def load_left_behind(state_folders: Iterable[Path]) -> list[pb.Rule]:
    """Return the rules in state folders that the node has used before, and no longer writes."""
    rules = []
    for folder in state_folders:
        try:
            rules += load(Settings(state_dir=folder))
        except StoreError:
            logger.warning("ignoring %s, which is damaged or cannot be read", folder / NAME)
    return rules


def encode(rules: Iterable[pb.Rule]) -> bytes:
    """Return the contents of a rule file: a magic string, a checksum and the encoded rules."""
    body = pb.ListRulesResponse(rules=rules).SerializeToString()
    return _header(body) + body


def claim_disk(lock: private_files.Lock) -> None:
    """Lock a folder of the disk tier, or raise `OSError` if another node has locked it.

    Otherwise two nodes with the same `disk` setting would read each other's rules.
    """
    try:
        is_ours = lock.acquire()
    except OSError:  # NFS cannot lock a folder. Any other error recurs on reading or writing.
        return
    if not is_ours:
        raise OSError(errno.EBUSY, "another node uses its folder")


def _read_copy(settings: Settings, path: Path) -> list[pb.Rule]:
    if path.parent not in (settings.state_dir, settings.admin_dir):
        claim_disk(lock := private_files.Lock(path.parent, is_folder=True))
        lock.release()
    return _read(path)


def _header(body: bytes) -> bytes:
    return _MAGIC + xxhash.xxh3_64_intdigest(body).to_bytes(8, "little")


def _read(path: Path) -> list[pb.Rule]:
    content = private_files.read(path, _MAX_BYTES)
    header, body = content[:_HEADER_BYTES], content[_HEADER_BYTES:]
    if header != _header(body):
        raise DecodeError
    return list(pb.ListRulesResponse.FromString(body).rules)
