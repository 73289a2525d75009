"""Helpers for tests of the disk tier's store. Each value is derived from its key and size."""

import os
import time
from contextlib import suppress

import numpy as np
import xxhash

from ascend_store.core.backend import Item, Result

KiB, MiB = 1 << 10, 1 << 20


def value(key, size_bytes):
    words = np.arange(-(-size_bytes // 8), dtype=np.uint64)
    return (words ^ np.uint64(xxhash.xxh3_64_intdigest(key.encode()))).view(np.uint8)[:size_bytes]


def put(disk, keys, size_bytes=64 * KiB + 64):
    values = {key: value(key, size_bytes) for key in keys}
    return disk.put([Item(key, values[key].ctypes.data, size_bytes) for key in keys])


def get(disk, keys, size_bytes=64 * KiB + 64):
    """Read the keys and return the results. Fail the test if a hit has the wrong bytes."""
    ranges = {key: np.zeros(size_bytes, np.uint8) for key in keys}
    results = disk.get_into([Item(key, ranges[key].ctypes.data, size_bytes) for key in keys])
    for key, result in zip(keys, results, strict=True):
        assert result is not Result.OK or np.array_equal(ranges[key], value(key, size_bytes)), key
    return results


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def scanned(disk):
    wait_until(lambda: not disk.status()["scanning"])
    return disk


def shard_files(folder):
    return {path.name: path for path in folder.glob("v1/*/*")}


def du(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in (".", *names):
            with suppress(FileNotFoundError):
                total += os.lstat(f"{parent}/{name}").st_blocks * 512
    return total


def fail(patch, name, number, when=lambda *arguments: True):
    """Make `os.NAME` fail with this errno whenever `when` accepts its arguments."""
    real = getattr(os, name)

    def call(*arguments, **options):
        if when(*arguments):
            raise OSError(number, os.strerror(number))
        return real(*arguments, **options)

    patch.setattr(os, name, call)
