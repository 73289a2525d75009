"""Hashes every byte of a model's weights, independently of their path and of file sharding."""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import xxhash

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.core.namespace import digest
from ascend_store.engines.fingerprint import digest_cache
from ascend_store.engines.fingerprint.files import (
    FileStamp,
    changed_since,
    wait_for_next_tick,
)
from ascend_store.utils.threads import parallel_map

NUM_THREADS = 8
"""The number of threads that read and hash weight files. Several are needed, because an NVMe drive
or a file server reaches full throughput only with several reads in flight.
"""
_CHUNK_BYTES = 64 << 20
"""A tensor is hashed in chunks of this size, in parallel. It is part of the digest's definition."""
_READ_BYTES = 4 << 20
_MAX_HEADER_BYTES = 100 << 20  # as in the safetensors library
_METADATA = "__metadata__"
_INDEXES = "*.safetensors.index.json"
_TRAINING_STATE = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")


class _Tensor(NamedTuple):
    """One tensor's byte range in a file.

    A PyTorch pickle file counts as one tensor, since only torch can parse it.
    """

    name: str
    description: object
    """What is hashed along with the bytes, such as the dtype and the shape."""
    start: int
    stop: int


def weight_files(folder: Path, prefer_pickles: bool = False) -> list[Path]:
    """Return the files in a model's or an adapter's folder that an engine may load."""
    with _translate_errors(folder):
        tensors = {*folder.glob("*.safetensors"), *_indexed_files(folder)}
        tensors = {path for path in tensors if path.exists()}
        pickles = {
            path
            for pattern in ("*.bin", "*.pt", "*.pth")
            for path in folder.glob(pattern)
            if not path.stem.startswith(_TRAINING_STATE)
        }
    files = pickles if prefer_pickles else tensors or pickles
    if not files:
        raise UnreadableWeightsError(f"{folder} has no safetensors or PyTorch files")
    return sorted(files)


def weight_files_digest(files: Sequence[Path], loaded_after_ns: int | None = None) -> str:
    """Return a digest of every tensor's name, dtype, shape and bytes in these weight files.

    This blocks while it reads the files that are not in the digest cache. Call it after the engine
    has loaded the files, with `loaded_after_ns` set to a Unix time from before the load. It raises
    `UnreadableWeightsError` if they are corrupt, or changed between that time and the end of
    hashing.
    """
    folder = files[0].parent
    with _translate_errors(folder):
        stamps = [FileStamp.of(path) for path in files]
        cached = {stamp: digest_cache.get(stamp) for stamp in stamps}
        uncached = {s: path for s, path in zip(stamps, files, strict=True) if cached[s] is None}
        cacheable = [stamp for stamp in uncached if digest_cache.is_cacheable(stamp)]
        wait_for_next_tick(uncached)
        hashed = _hash_files(uncached)
        contents = [cached[stamp] or hashed.get(stamp, {}) for stamp in stamps]
        result = _combine(files, contents)
        if stamps != [FileStamp.of(path) for path in files]:
            raise UnreadableWeightsError(f"the files in {folder} changed while they were hashed")
        digest_cache.put({stamp: hashed[stamp] for stamp in cacheable})
        sources = [*files, *folder.glob(_INDEXES)]
        if loaded_after_ns is not None and changed_since(sources, loaded_after_ns):
            raise UnreadableWeightsError(f"the files in {folder} changed while the engine started")
    return result


@contextmanager
def _translate_errors(folder: Path) -> Iterator[None]:
    """Turn any error from reading or parsing a weight file into `UnreadableWeightsError`."""
    bad_file = (OSError, ValueError, OverflowError, RecursionError)
    unexpected_json = (KeyError, TypeError, AttributeError)
    try:
        yield
    except bad_file + unexpected_json as error:
        raise UnreadableWeightsError(f"cannot read the weights in {folder}: {error}") from None


def _indexed_files(folder: Path) -> set[Path]:
    """Return the files that the folder's safetensors indexes list."""
    indexes = [json.loads(index.read_bytes()) for index in folder.glob(_INDEXES)]
    return {folder / name for index in indexes for name in index["weight_map"].values()}


def _combine(files: Sequence[Path], contents: list[dict[str, str]]) -> str:
    """Combine the tensor digests of all files into one digest.

    File names are left out, unless they can determine which tensors an engine loads: when two files
    have a tensor of the same name, or when an index omits one of the files.
    """
    names = [name for content in contents for name in content if not name.startswith(_METADATA)]
    indexed = _indexed_files(files[0].parent)
    if len(set(names)) == len(names) and (not indexed or indexed >= set(files)):
        return digest(sorted({item for content in contents for item in content.items()}))
    indexes = {
        index.name: json.loads(index.read_bytes())["weight_map"]
        for index in files[0].parent.glob(_INDEXES)
    }
    return digest([path.name for path in files], contents, indexes)


def _hash_files(files: dict[FileStamp, Path]) -> dict[FileStamp, dict[str, str]]:
    """Return the digest of each tensor of each file, by the tensor's name."""
    tensors = {stamp: _list_tensors(path, stamp.size) for stamp, path in files.items()}
    buffers = threading.local()

    def chunks_of(stamp: FileStamp, tensor: _Tensor) -> list[tuple[str, int, int]]:
        starts = range(tensor.start, tensor.stop, _CHUNK_BYTES)
        return [(stamp.path, start, min(start + _CHUNK_BYTES, tensor.stop)) for start in starts]

    def hash_chunk(chunk: tuple[str, int, int]) -> str:
        if not hasattr(buffers, "view"):
            buffers.view = memoryview(bytearray(_READ_BYTES))
        return _hash_range(*chunk, buffers.view)

    chunks = [c for stamp in files for tensor in tensors[stamp] for c in chunks_of(stamp, tensor)]
    hashes = dict(zip(chunks, parallel_map(hash_chunk, chunks, NUM_THREADS), strict=True))
    return {
        stamp: {
            tensor.name: digest(tensor.description, [hashes[c] for c in chunks_of(stamp, tensor)])
            for tensor in tensors[stamp]
        }
        for stamp in files
    }


def _hash_range(path: str, start: int, stop: int, buffer: memoryview) -> str:
    """Return the hex digest of the file's bytes from `start` up to `stop`.

    This reads into `buffer` with `preadv` and does not map the file, because the engine would crash
    if a mapped file were truncated.
    """
    hasher, descriptor = xxhash.xxh3_128(), os.open(path, os.O_RDONLY)
    try:
        while start < stop:
            num_read = os.preadv(descriptor, [buffer[: stop - start]], start)
            if not num_read:
                raise ValueError(f"{Path(path).name} is cut short")
            hasher.update(buffer[:num_read])
            start += num_read
    finally:
        os.close(descriptor)
    return hasher.hexdigest()


def _list_tensors(path: Path, file_bytes: int) -> list[_Tensor]:
    """Return the file's tensors in the order of their bytes."""
    if path.suffix != ".safetensors":
        return [_Tensor(path.name, "PyTorch file", 0, file_bytes)]
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ValueError(f"{path.name} is not a safetensors file")
        header = dict(json.loads(file.read(header_bytes)))
    metadata, tensors = header.pop(_METADATA, None) or {}, []
    if "tensor_names" in metadata:  # torchao stores its quantisation scheme there
        tensors += [_Tensor(f"{_METADATA}.{key}", text, 0, 0) for key, text in metadata.items()]
    for name, entry in header.items():
        start, stop = (8 + header_bytes + offset for offset in entry["data_offsets"])
        if not 8 + header_bytes <= start <= stop <= file_bytes:
            raise ValueError(f"{path.name} is cut short")
        tensors.append(_Tensor(name, [entry["dtype"], entry["shape"]], start, stop))
    return sorted(tensors, key=lambda tensor: tensor.start)
