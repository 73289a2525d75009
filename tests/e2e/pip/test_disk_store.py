"""Test the disk tier's store: conformance, real kills, small file systems and many files."""

import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

import pytest

from ascend_store.backend.conformance import DataConformance
from ascend_store.core.backend import Result
from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.storage.disk import DiskBackend, check
from ascend_store.storage.disk.files import FAN_OUT, fan_out
from tests.support.disks import KiB, MiB, du, get, put, scanned, shard_files, value

OK, MISSING, WRONG_SIZE, FULL, FAILED, *_ = Result


class TestDisk(DataConformance):
    memory_bytes = 64 * MiB

    @pytest.fixture
    def backend(self, request, tmp_path):
        """Provide a disk backend, in /dev/shm for the test with a huge batch.

        A disk mounted with `discard` can take a millisecond to delete each of 10,000 files.
        """
        parent = "/dev/shm" if "huge_batch" in request.node.name else tmp_path
        with (
            tempfile.TemporaryDirectory(dir=parent) as folder,
            closing(DiskBackend(Path(folder), self.memory_bytes)) as disk,
        ):
            yield scanned(disk)


def command(function, folder):
    code = f"from tests.e2e.pip.test_disk_store import *; {function.__name__}(Path(sys.argv[1]))"
    return {"args": [sys.executable, "-c", code, folder], "cwd": Path(__file__).parents[3]}


def run_on_tmpfs(function, folder, options):
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o {options} none "$0" && exec "$@"']
    if subprocess.run([*mount, folder, "true"]).returncode:
        pytest.skip("needs user namespaces")
    child = command(function, folder)
    subprocess.run([*mount, folder, *child["args"]], cwd=child["cwd"], check=True, timeout=120)


def churn(disk):
    def write():
        while True:
            page = random.getrandbits(64)
            assert put(disk, [f"{page}-0", f"{page}-1"], 300 * KiB) == [OK, OK]

    threads = ThreadPoolExecutor()
    next(as_completed([threads.submit(write), threads.submit(write)]))
    os._exit(1)


def churn_in_forks(folder):
    """Run each round of writes in a fork, so that no round repeats the imports."""
    while sys.stdin.readline():
        if not (pid := os.fork()):
            disk = scanned(DiskBackend(folder, 4 * MiB))
            print(os.getpid(), flush=True)
            churn(disk)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def test_a_kill_at_any_moment_leaves_no_torn_file_and_exceeds_no_limit(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(**command(churn_in_forks, tmp_path), **pipes) as parent:
        num_cut_short = 0
        for attempt in itertools.count():
            print(file=parent.stdin, flush=True)
            pid = int(parent.stdout.readline())
            assert pid > 1, "the writer did not start"
            try:
                time.sleep(random.uniform(0, 0.03))
                with pytest.raises(StoreError, match="in use by another node"):
                    DiskBackend(tmp_path, 4 * MiB)
            finally:
                os.kill(pid, signal.SIGKILL)
            assert int(parent.stdout.readline()) == -signal.SIGKILL
            assert du(tmp_path) <= 4 * MiB
            num_cut_short += any(tmp_path.glob("v1/incoming*"))
            keys = list(shard_files(tmp_path))
            with closing(DiskBackend(tmp_path, 4 * MiB)) as disk:
                assert get(disk, keys, 300 * KiB) == [OK] * len(keys)
                assert scanned(disk).status()["shards"] == len(keys)
                assert not any(tmp_path.glob("v1/incoming*"))
            if attempt >= 20 and num_cut_short:
                break
            assert attempt < 500, "no kill fell inside a write"


def test_readers_writers_and_removers_of_the_same_keys_keep_the_accounting_correct(tmp_path):
    def work(seed):
        rng = random.Random(seed)
        for _ in range(60):
            keys = [f"p{page}-{shard}" for page in rng.sample(range(20), 2) for shard in (0, 1)]
            assert put(disk, keys) == [OK] * 4
            assert set(get(disk, keys)) <= {OK, MISSING}
            assert disk.remove([f"p{rng.randrange(20)}-0"]) == [OK]

    with closing(scanned(DiskBackend(tmp_path, MiB))) as disk, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
        keys = list(shard_files(tmp_path))
        assert disk.status()["shards"] == len(keys)
        assert disk.remove(keys) == [OK] * len(keys)
        assert disk.status()["used_bytes"] == du(tmp_path)


def overfill(folder):
    keys = [f"p{page}-0" for page in range(100)]
    disk = scanned(DiskBackend(folder, 1024 * MiB))
    assert [put(disk, [key])[0] for key in keys] == [OK] * 100
    assert get(disk, [keys[0], *keys[-5:]]) == [MISSING] + [OK] * 5
    assert put(disk, ["huge-0"], 3 * MiB) == [FULL]
    assert get(disk, keys[-5:]) == [OK] * 5
    assert disk.status()["shards"] == len(shard_files(folder))


@pytest.mark.parametrize("options", ["size=2m", "size=2m,nr_inodes=24"])
def test_on_a_file_system_smaller_than_the_limit_the_store_evicts_and_continues(tmp_path, options):
    run_on_tmpfs(overfill, tmp_path, options)


def share_with_a_hog(folder):
    disk = scanned(DiskBackend(folder / "disk", 1024 * MiB))
    with pytest.raises(OSError, match="No space left"):
        (folder / "hog").write_bytes(bytes(3 * MiB))
    check(folder / "disk")
    assert put(disk, ["a-0"]) + get(disk, ["a-0"]) == [FULL, MISSING]
    (folder / "hog").unlink()
    assert put(disk, ["a-0"], MiB) + get(disk, ["a-0"], MiB) == [OK, OK]
    disk.close()
    subprocess.run(["mount", "-o", "remount,bind,ro", folder], check=True)
    with pytest.raises(SettingsError, match="Read-only file system"):
        check(folder / "disk")


def test_a_disk_that_others_have_filled_is_full_until_they_make_room(tmp_path):
    run_on_tmpfs(share_with_a_hog, tmp_path, "size=2m")


def write_past_the_file_size_limit(folder):
    disk = scanned(DiskBackend(folder, 4 * MiB))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 * KiB, 100 * KiB))
    assert put(disk, ["a-0"], 200 * KiB) + put(disk, ["b-0"]) == [FAILED, OK]
    assert get(disk, ["a-0", "b-0"]) == [MISSING, OK]
    assert du(folder) < 100 * KiB


def test_a_write_that_the_kernel_ends_halfway_leaves_nothing(tmp_path):
    child = command(write_past_the_file_size_limit, tmp_path)
    done = subprocess.run(**child, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "cannot write files" in done.stderr


def find_100_000(folder):
    keys = [f"as1-{page:032x}-{shard}" for page in range(12_500) for shard in range(8)]
    asked = keys[::5000]
    for name in FAN_OUT:
        (folder / "v1" / name).mkdir(parents=True)
    os.chdir(folder / "v1")
    for key in keys:
        os.mknod(f"{fan_out(key)}/{key}")
    for key in asked:
        (folder / "v1" / fan_out(key) / key).write_bytes(value(key, 100))
    disk = DiskBackend(folder, 1024 * MiB)
    assert get(disk, [*asked, "new-0"], 100) == [OK] * 20 + [MISSING]
    assert disk.status()["shards"] < 100_000
    assert scanned(disk).status()["shards"] == 100_000
    assert disk.exists(keys) + put(disk, ["new-0"]) == [OK] * 100_001


def test_100_000_shards_are_served_during_the_start_up_scan(tmp_path):
    run_on_tmpfs(find_100_000, tmp_path, "size=64m,nr_inodes=200k")
