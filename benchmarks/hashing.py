"""Measures how fast weights are hashed, compared with a plain read of the same bytes."""

import itertools
import os

import numpy as np
import torch

from ascend_store.engines.fingerprint import weight_digest, weight_files, weight_files_digest
from ascend_store.utils.threads import parallel_map
from ascend_store.worker.live_weights import LiveDigest, checksum_weights, sample_weights
from benchmarks.measure import Row, medians, seconds
from tests.support.weight_files import write_safetensors

MiB = 1 << 20
NUM_FILES, NUM_TENSORS, TENSOR_BYTES = 4, 16, 32 * MiB
TOTAL_BYTES = NUM_FILES * NUM_TENSORS * TENSOR_BYTES


def drop_from_the_page_cache(files):
    for path in files:
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(path):
    buffer = bytearray(4 * MiB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def checkpoint_rows(folder):
    data, caches = np.random.default_rng(0).bytes(TENSOR_BYTES), itertools.count()
    for number in range(NUM_FILES):
        tensors = {f"layer.{number}.{i}": data for i in range(NUM_TENSORS)}
        write_safetensors(folder / f"model-{number}.safetensors", tensors)
    files = weight_files(folder)

    def plain_read():
        parallel_map(read, files, weight_digest.NUM_THREADS)

    def first_start():
        os.environ["XDG_CACHE_HOME"] = str(folder / f"cache-{next(caches)}")
        weight_files_digest(files)

    def from_disk(function):
        drop_from_the_page_cache(files)
        return seconds(function)

    cold = medians(3, read=lambda: from_disk(plain_read), hash=lambda: from_disk(first_start))
    warm = medians(3, first=lambda: seconds(first_start))
    again = medians(3, second=lambda: seconds(weight_files_digest, files))
    yield Row("Hashing 2 GiB from the disk", TOTAL_BYTES / cold["hash"] / 1e9, "GB/s")
    yield Row("  against a plain read", cold["read"] / cold["hash"], "of its speed", at_least=0.7)
    yield Row("Hashing 2 GiB from the page cache", TOTAL_BYTES / warm["first"] / 1e9, "GB/s")
    yield Row("A remembered digest", again["second"] * 1e3, "ms", at_most=50)


def live_rows():
    model = torch.nn.ParameterList(torch.ones(4096, 4096, dtype=torch.bfloat16) for _ in range(32))
    times = medians(
        3,
        digest=lambda: seconds(lambda: LiveDigest([model]).future.result()),
        checksum=lambda: seconds(checksum_weights, model),
        sample=lambda: seconds(sample_weights, model),
    )
    yield Row("Hashing 1 GiB of live weights on the CPU", (1 << 30) / times["digest"] / 1e9, "GB/s")
    yield Row("A checksum of them, as `PromptCache` takes", times["checksum"] * 1e3, "ms")
    yield Row("A sample of them", times["sample"] * 1e3, "ms")


def run(folder):
    before = dict(os.environ)
    try:
        yield from checkpoint_rows(folder)
    finally:
        os.environ.pop("XDG_CACHE_HOME", None)
        os.environ.update(before)
    yield from live_rows()
