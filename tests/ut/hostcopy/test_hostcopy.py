import importlib.util
import mmap
import random
import resource
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from ascend_store import hostcopy
from ascend_store.hostcopy import Places
from tests.support.nodes import eventually


@pytest.fixture(params=["native", "portable", "memmove"])
def routine(request, monkeypatch, tmp_path):
    if request.param == "native":
        assert hostcopy.IS_NATIVE, "the package was installed without a compiler"
    elif request.param == "memmove":
        monkeypatch.setattr(hostcopy, "IS_NATIVE", False)
    else:  # Build the C code as it is built on ARM.
        source, library = Path(hostcopy.__file__).with_name("_native.c"), tmp_path / "_native.so"
        flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Werror", "-DASCEND_STORE_PORTABLE"]
        subprocess.run(
            ["cc", *flags, "-I", sysconfig.get_path("include"), source, "-o", library], check=True
        )
        spec = importlib.util.spec_from_file_location("_native", library)
        monkeypatch.setattr(hostcopy, "_native", importlib.util.module_from_spec(spec))


@pytest.mark.parametrize("max_threads", [1, 3])
@pytest.mark.parametrize("count", [0, 3, 1500])
def test_pieces_of_any_size_and_alignment_are_copied_and_nothing_else_changes(
    routine, max_threads, count
):
    chance, stride = random.Random(count), 40_000
    source = np.frombuffer(chance.randbytes(1 << 20), np.uint8)
    target, expected = np.zeros((2, count * stride), np.uint8)
    pieces = []
    for slot in range(count):
        size = chance.choice([0, 1, 63, 255, 256, 257, 4096, chance.randint(30_000, 39_000), 32768])
        to, origin = slot * stride + chance.randrange(128), chance.randrange(len(source) - size)
        expected[to : to + size] = source[origin : origin + size]
        pieces.append((target.ctypes.data + to, source.ctypes.data + origin, size))
    targets, sources, sizes = np.array(pieces, np.int64).reshape(-1, 3).T
    hostcopy.copy(Places.at(targets), Places.at(sources), sizes, max_threads)
    assert np.array_equal(target, expected)


@pytest.mark.parametrize("max_threads", [1, 3])
def test_each_piece_of_a_row_is_copied_from_its_own_base(routine, max_threads):
    source = np.random.default_rng(0).integers(1, 256, (2, 700, 4096), np.uint8)
    target = np.zeros((700, 8192), np.uint8)
    bases = source.ctypes.data + np.arange(1400).reshape(2, 700).T * 4096
    hostcopy.copy(
        Places.at(np.array([0, 4096]), target.ctypes.data + np.arange(700) * 8192),
        Places(bases, columns=np.array([1, 0]), offsets=np.array([0, 96])),
        np.array([4096, 4000]),
        max_threads,
    )
    assert np.array_equal(target, np.hstack([source[1], source[0, :, 96:], np.zeros((700, 96))]))


def test_a_large_copy_is_shared_with_another_thread():
    """Page faults show who copied: the first thread to write to a page is charged with one."""
    source, count = np.ones(1 << 20, np.uint8), 64

    def faults_of_other_threads():
        process, thread = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_THREAD))
        return process.ru_minflt - thread.ru_minflt

    def is_shared():
        untouched = mmap.mmap(-1, count * len(source))
        untouched.madvise(mmap.MADV_NOHUGEPAGE)
        target, before = np.frombuffer(untouched, np.uint8), faults_of_other_threads()
        hostcopy.copy(
            Places.at(np.array([0]), target.ctypes.data + np.arange(count) * len(source)),
            Places.at(np.array([0]), np.full(count, source.ctypes.data)),
            np.array([len(source)]),
            max_threads=2,
        )
        return faults_of_other_threads() - before > target.size // mmap.PAGESIZE // 8

    eventually(is_shared)
