"""Naming a checkpoint by its content: not by its path, and not by how it is cut into files."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple

from ascend_store.core.errors import UnreadableWeightsError as UnreadableWeightsError

_WINDOW_BYTES = 4096
_WINDOWS = 16384
"""Over the whole checkpoint. A tensor smaller than its share of them is read whole."""
_MIN_WINDOWS = 3
_MAX_EMBEDDING_BYTES = 4 << 30
"""Up to this an embedding is read whole: tuning a few added tokens changes only their rows."""
_MAX_HEADER_BYTES = 100 << 20  # as in the safetensors library
_BAD_FILE = (OSError, ValueError, OverflowError, RecursionError, zipfile.BadZipFile)
_BAD_SHAPE = (KeyError, TypeError, AttributeError)
"""Of JSON that is not as expected."""


class _Tensor(NamedTuple):
    path: Path
    label: str
    offset: int
    size: int


def weight_files(folder: Path, prefer_pickles: bool = False) -> list[Path]:
    """The files in a model's or an adapter's folder that an engine would load."""
    try:
        tensors = set(folder.glob("*.safetensors"))
        for index in folder.glob("*.safetensors.index.json"):
            tensors |= {
                folder / name for name in json.loads(index.read_bytes())["weight_map"].values()
            }
        tensors = {path for path in tensors if path.exists()}
    except _BAD_FILE + _BAD_SHAPE as error:
        raise UnreadableWeightsError(f"cannot list the weights in {folder}: {error}") from None
    pickles = {
        path
        for pattern in ("*.bin", "*.pt", "*.pth")
        for path in folder.glob(pattern)
        if path.stem not in ("training_args", "optimizer", "scheduler", "scaler", "rng_state")
    }
    files = pickles if prefer_pickles else tensors or pickles
    if not files:
        raise UnreadableWeightsError(f"{folder} has no safetensors or PyTorch files")
    return sorted(files)


def fingerprint(files: Sequence[Path]) -> str:
    """A digest of every tensor's name, type and shape, and of samples spread over each."""
    try:
        tensors = [tensor for path in files for tensor in _tensors(path)]
        num_windows = max(_MIN_WINDOWS, _WINDOWS // max(1, len(tensors)))
        digests = []
        for path, in_file in groupby(tensors, lambda tensor: tensor.path):
            with path.open("rb") as file:
                digests += [_sample(file.fileno(), tensor, num_windows) for tensor in in_file]
    except _BAD_FILE + _BAD_SHAPE as error:
        raise UnreadableWeightsError(
            f"cannot read the weights in {files[0].parent}: {error}"
        ) from None
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]


def changed_since(files: Sequence[Path], time_ns: int) -> bool:
    """Whether these paths may have led to other bytes then. Copies and moves keep an mtime."""
    paths = {path for file in files for path in (file.absolute(), file.resolve())}
    paths |= {parent for path in paths for parent in path.parents}
    for path in paths:
        stat = path.lstat()
        # A folder that has only gained or lost an entry has the two times alike.
        is_news = not S_ISDIR(stat.st_mode) or stat.st_ctime_ns != stat.st_mtime_ns
        if is_news and stat.st_ctime_ns > time_ns:
            return True
    return False


def _tensors(path: Path) -> Iterator[_Tensor]:
    if path.suffix != ".safetensors":
        # PyTorch's files are archives with a member for each tensor, and a CRC of all of it.
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                label = f"{path.name} {member.filename} {member.CRC}"
                yield _Tensor(path, label, member.header_offset, member.compress_size)
        return
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ValueError(f"{path.name} is not a safetensors file")
        header = json.loads(file.read(header_bytes))
    for name, entry in dict(header).items():
        if name != "__metadata__":
            start, stop = entry["data_offsets"]
            label = f"{name} {entry['dtype']} {entry['shape']}"
            yield _Tensor(path, label, 8 + header_bytes + start, stop - start)


def _sample(descriptor: int, tensor: _Tensor, num_windows: int) -> bytes:
    is_embedding = "embed" in tensor.label and tensor.size <= _MAX_EMBEDDING_BYTES
    if is_embedding or tensor.size <= num_windows * _WINDOW_BYTES:
        step = 1 << 20
        windows = [(at, min(step, tensor.size - at)) for at in range(0, tensor.size, step)]
    else:
        last = tensor.size - _WINDOW_BYTES
        windows = [(i * last // (num_windows - 1), _WINDOW_BYTES) for i in range(num_windows)]
    digest = hashlib.sha256(tensor.label.encode())
    for start, size in windows:
        data = os.pread(descriptor, size, tensor.offset + start)
        if len(data) != size:
            raise ValueError(f"{tensor.path.name} is cut short")
        digest.update(data)
    return digest.digest()
