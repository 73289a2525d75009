"""Test the disk tier's store on real files. Slower tests: tests/e2e/pip/test_disk_store.py."""

import errno
import fcntl
import os
import random
import shutil
import threading
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest

from ascend_store.core import shard_format
from ascend_store.core.backend import RECORD_LAYOUT, Result
from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.storage.disk import DiskBackend, check, index, page_folder, store
from ascend_store.storage.disk.files import DiskFiles, fan_out
from ascend_store.utils.threads import Threads
from tests.support.disks import (
    KiB,
    MiB,
    du,
    fail,
    get,
    put,
    scanned,
    shard_files,
    value,
    wait_until,
)

OK, MISSING, WRONG_SIZE, FULL, FAILED, *_ = Result


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def start(folder):
    with ExitStack() as stack:

        def start(size_bytes=MiB, wait=True):
            disk = stack.enter_context(closing(DiskBackend(folder, size_bytes)))
            return scanned(disk) if wait else disk

        yield start


@pytest.fixture
def scan_gate(monkeypatch):
    """Provide an event that blocks the disk's scans while it is clear."""
    gate, keys = threading.Event(), DiskFiles.keys
    gate.set()
    monkeypatch.setattr(DiskFiles, "keys", lambda *arguments: gate.wait(10) and keys(*arguments))
    return gate


def chain(name, length):
    return [f"{name}{number}-0" for number in range(length)]


def present(folder, keys):
    """Return the keys that have a file. Unlike `exists`, this does not count as a use."""
    files = shard_files(folder)
    return [key for key in keys if key in files]


def assert_books_are_right(disk, folder):
    status = disk.status()
    assert du(folder) <= status["used_bytes"] <= status["capacity_bytes"]
    assert status["shards"] == len(shard_files(folder))
    assert not any(folder.glob("v1/incoming*"))


def test_files_lie_where_the_format_says_and_are_private(start, folder):
    (folder / "v1").mkdir(mode=0o755, parents=True)
    put(start(), ["as1-00ff-3"])
    path = folder / "v1" / f"{zlib.crc32(b'as1-00ff-') & 0xFF:02x}" / "as1-00ff-3"
    assert path.stat().st_size == 64 * KiB + 64
    assert not any(each.stat().st_mode & 0o077 for each in (path, path.parent, folder / "v1"))


def test_the_limit_holds_at_every_rename_and_across_restarts(start, folder, monkeypatch):
    """The last restart has a smaller limit."""
    rename, peaks = os.rename, []

    def measured(*paths):
        peaks.append(du(folder))
        rename(*paths)
        peaks.append(du(folder))

    monkeypatch.setattr(os, "rename", measured)
    last = []
    for name, limit in (("a", 4 * MiB), ("b", 4 * MiB), ("c", 2 * MiB)):
        disk = start(limit)
        assert du(folder) <= limit
        assert get(disk, last, 500 * KiB) == [OK] * len(last)
        keys = chain(name, 5 * limit // (500 * KiB))
        assert [put(disk, [key], 500 * KiB)[0] for key in keys] == [OK] * len(keys)
        assert 0.7 * limit < max(peaks) <= limit
        assert_books_are_right(disk, folder)
        disk.close()
        last, peaks[:] = keys[-3:], []


def test_folders_count_toward_the_limit_and_empty_ones_are_removed(start, folder):
    disk, keys = start(128 * KiB), chain("a", 60)
    assert [put(disk, [key], 1)[0] for key in keys] == [OK] * 60
    assert_books_are_right(disk, folder)
    disk.remove(keys)
    assert [path.name for path in (folder / "v1").iterdir()] == ["lock"]
    assert disk.status()["used_bytes"] == du(folder)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("use", [DiskBackend.exists, get, put])
def test_a_use_protects_a_chain_and_its_tail_is_evicted_first(start, folder, use, restart):
    disk, used, idle = start(), chain("used", 5), chain("idle", 5)
    put(disk, used[::-1])
    put(disk, idle)
    assert use(disk, used) == [OK] * 5
    if restart:
        disk.close()
        disk = start()
    gone = []
    for key in chain("new", 15):
        put(disk, [key])
        gone += sorted({*used, *idle} - {*gone, *shard_files(folder)}, reverse=True)
        if len(gone) < 5:
            assert present(folder, used) == used
    assert sorted(gone, key=lambda key: key[0]) == idle[::-1] + used[::-1]


def test_uses_are_written_to_the_files_before_the_store_is_closed(start, folder, monkeypatch):
    monkeypatch.setattr(store, "_UPKEEP_S", 0.01)
    disk, keys = start(), chain("a", 3)
    put(disk, keys[::-1])
    disk.exists(keys)
    files = shard_files(folder)
    wait_until(lambda: sorted(keys, key=lambda key: -files[key].stat().st_mtime_ns) == keys)


def test_a_chain_longer_than_the_disk_keeps_its_head(start, folder):
    disk, keys = start(), chain("a", 30)
    results = put(disk, keys)
    count = results.count(OK)
    assert count >= 11
    assert results == [OK] * count + [FULL] * (30 - count)
    assert present(folder, keys) == keys[:count]


def test_a_page_larger_than_the_disk_evicts_nothing(start):
    disk = start()
    put(disk, ["small-0"])
    assert put(disk, ["large-0", "large-1"], 600 * KiB) == [FULL, FULL]
    assert disk.exists(["small-0", "large-0"]) == [OK, MISSING]


def test_the_shards_of_a_page_are_used_and_evicted_together(start, folder):
    disk = start()
    for page in range(20):
        assert put(disk, [f"p{page}-{shard}" for shard in range(8)], 20 * KiB) == [OK] * 8
        assert disk.exists(["p0-7"]) == [OK]
        files = shard_files(folder)
        assert len(files) == 8 * len({key.split("-")[0] for key in files})
    assert "p0-0" in files
    assert "p1-0" not in files


def test_writes_succeed_when_every_page_has_been_looked_up_since_they_began(start, monkeypatch):
    disk, keys, cost = start(), chain("a", 40), DiskFiles.cost
    monkeypatch.setattr(
        DiskFiles, "cost", lambda *arguments: disk.exists(keys) and cost(*arguments)
    )
    assert [put(disk, [key])[0] for key in keys] == [OK] * 40


def test_the_index_agrees_with_a_naive_one(monkeypatch):
    monkeypatch.setattr(index, "_BUCKET_MASK", 3)
    monkeypatch.setattr(index, "_QUEUE_LENGTH", 2)
    rng, fast, sizes, stamps = random.Random(0), index.DiskIndex(), {}, {}
    keys = [stem + end for stem in "abcdef" for end in ("", "-", "-0", "-1", "-10", "-1-0", "a-0")]
    pages = sorted({index.page_of(key) for key in keys})
    for now in range(10, 15_000, 10):
        key, batch = rng.choice(keys), rng.sample(keys, 3)
        page = index.page_of(key)
        if key in sizes:
            fast.discard(key)
            del sizes[key]
        else:
            sizes[key], stamp = rng.randrange(1, 5000), rng.randrange(now // 10) * 10 + 1
            fast.add(key, sizes[key], stamp)
            stamps[page] = max(stamps.get(page, 0), stamp)
        stamps = {page: stamps[page] for page in map(index.page_of, sizes)}
        assert fast.use(batch, now) == [key in sizes for key in batch]
        stamps |= {index.page_of(batch[i]): now - i for i in (2, 1, 0) if batch[i] in sizes}
        spared = rng.sample(pages, rng.randrange(len(pages)))
        oldest = min((stamps[page] for page in stamps if page not in spared), default=None)
        coldest = fast.coldest(spared)
        page = index.page_of(coldest[0]) if coldest else None
        assert stamps.get(page) == oldest
        assert set(coldest) == {key for key in sizes if index.page_of(key) == page}
        assert (fast.used_bytes, fast.num_shards) == (sum(sizes.values()), len(sizes))


def test_the_disk_serves_reads_while_it_scans_and_a_folder_over_its_limit_does_not_grow(
    start, folder, scan_gate
):
    with closing(start()) as disk:
        put(disk, ["a-0", "b-0", "c-0", "d-0", "e-0"])
    scan_gate.clear()
    disk = start(200 * KiB, wait=False)
    assert disk.exists(["e-0", "x-0", "../lock"]) == [OK, MISSING, MISSING]
    assert get(disk, ["d-0", "x-0"]) == [OK, MISSING]
    assert put(disk, ["x-0"]) == [FULL]
    assert disk.remove(["a-0"]) + disk.exists(["a-0"]) == [OK, MISSING]
    assert disk.status()["scanning"] == 1
    scan_gate.set()
    scanned(disk)
    assert sorted(shard_files(folder)) == ["d-0", "e-0"]
    assert_books_are_right(disk, folder)


def stop_the_scan_at(subfolder, monkeypatch):
    """Keep the scans from ending, by making one subfolder impossible to list."""
    monkeypatch.setattr(store, "_UPKEEP_S", 0.01)
    monkeypatch.setattr(page_folder, "_SHORT_SCAN_S", 0)

    def is_the_scan(path):  # `du` must still see the subfolder.
        is_upkeep = threading.current_thread() is not threading.main_thread()
        return is_upkeep and str(path).endswith(f"/{subfolder}")

    fail(monkeypatch, "scandir", errno.EIO, is_the_scan)


def keys_in(subfolder, count):
    return [key for key in chain("old", 1000 * count) if fan_out(key) == subfolder][:count]


@pytest.mark.parametrize("size_is_known", [False, True])
def test_writes_go_on_during_the_scan_and_never_exceed_the_limit(
    start, folder, monkeypatch, caplog, size_is_known
):
    unscanned, new = keys_in("07", 6), chain("new", 30)
    with closing(start()) as disk:
        assert put(disk, unscanned + chain("scanned", 5)) == [OK] * 11
    if not size_is_known:
        fail(monkeypatch, "getxattr", errno.ENODATA)
    with monkeypatch.context() as patch:
        stop_the_scan_at("07", patch)
        disk = start(wait=False)
        wait_until(lambda: "cannot list files" in caplog.text)
        for key in new:
            assert put(disk, [key]) + get(disk, [key]) == [OK, OK]
            assert du(folder) <= MiB
        assert disk.status()["scanning"] == 1
        assert get(disk, unscanned) == [OK] * 6
    assert_books_are_right(scanned(disk), folder)


@pytest.mark.parametrize("size_from", ["a clean shutdown", "the file system"])
def test_a_folder_that_is_known_to_have_room_evicts_nothing_during_the_scan(
    start, folder, monkeypatch, caplog, size_from
):
    old, new = chain("old", 4), chain("new", 6)
    with closing(start()) as disk:
        put(disk, old)
    if size_from == "the file system":
        fail(monkeypatch, "getxattr", errno.ENODATA)
        usage = os.statvfs_result((4096, 4096, 1000, 900, 900, 0, 0, 0, 0, 255))
        monkeypatch.setattr(os, "fstatvfs", lambda _: usage)
    elif not os.listxattr(folder / "v1"):
        pytest.skip("needs a file system with extended attributes")
    stop_the_scan_at("07", monkeypatch)
    disk = start(wait=False)
    wait_until(lambda: "cannot list files" in caplog.text)
    assert put(disk, new) + get(disk, old) == [OK] * 10


def test_the_size_at_shutdown_is_not_trusted_once_files_have_been_added(
    start, folder, monkeypatch, caplog
):
    """That happens after a rollback to a release that does not note the size."""
    start().close()
    (folder / "v1/07").mkdir()
    for key in keys_in("07", 9):
        (folder / "v1/07" / key).write_bytes(bytes(100 * KiB))
    stop_the_scan_at("07", monkeypatch)
    disk = start(wait=False)
    wait_until(lambda: "cannot list files" in caplog.text)
    put(disk, chain("new", 5))
    assert du(folder) <= MiB


def test_no_record_is_evicted_before_the_scan_has_found_the_older_pages(
    start, folder, monkeypatch, caplog
):
    record = shard_format.name(bytes(16), 0, RECORD_LAYOUT)
    with closing(start()) as disk:
        for key in (*keys_in("07", 5), record, *chain("later", 5)):
            put(disk, [key])
    stop_the_scan_at("07", monkeypatch)
    disk = start(wait=False)
    wait_until(lambda: "cannot list files" in caplog.text)
    assert [put(disk, [key])[0] for key in chain("new", 20)] == [OK] * 20
    assert disk.peek([record, "later0-0"]) == [OK, MISSING]


def test_the_pages_of_several_puts_are_written_at_once_and_directly(start, folder, monkeypatch):
    """The barrier opens only if all six pages are inside a write at the same time."""
    disk, barrier, write, written = start(64 * MiB), threading.Barrier(6), os.write, Counter()

    def counted(descriptor, data):
        is_direct = bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)
        if len(data) == MiB:
            barrier.wait(20)
        written.update([(is_direct, len(data))])
        return write(descriptor, data)

    chains = [chain("a", 3), chain("b", 3)]
    with monkeypatch.context() as patch, ThreadPoolExecutor() as threads:
        patch.setattr(os, "write", counted)
        assert list(threads.map(lambda keys: put(disk, keys, MiB + 64), chains)) == [[OK] * 3] * 2
    assert written == {(True, MiB): 6, (False, 4096): 6}
    assert get(disk, chains[0] + chains[1], MiB + 64) == [OK] * 6
    assert_books_are_right(disk, folder)


def test_parallel_writers_to_a_full_folder_all_succeed_within_the_limit(start, folder, monkeypatch):
    """The folder has room for three pages. Each key is written by two threads."""
    disk, rename, peaks = start(2 * MiB), os.rename, []
    lock, unlink = threading.Lock(), os.unlink

    def measured(call, *paths):
        with lock:  # Otherwise `du` could count both a file and the one that takes its place.
            peaks.append(du(folder))
            call(*paths)

    monkeypatch.setattr(os, "rename", partial(measured, rename))
    monkeypatch.setattr(os, "unlink", partial(measured, unlink))
    keys = sorted(chain("a", 30) * 2)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda key: put(disk, [key], 600 * KiB), keys)) == [[OK]] * 60
    assert max(peaks) <= 2 * MiB
    assert_books_are_right(disk, folder)


@pytest.mark.parametrize("new_bytes", [MiB + 64, MiB + 1, MiB + 4096])
def test_a_full_folder_overwrites_the_files_that_it_evicts(start, folder, monkeypatch, new_bytes):
    disk, new = start(5 * MiB), ["a-0", "a-1", "b-0", "b-1"]
    put(disk, ["x-0", "x-1", "y-0", "y-1"], MiB + 64)
    unlinked = []
    fail(monkeypatch, "unlink", 0, unlinked.append)
    assert put(disk, new, new_bytes) + get(disk, new, new_bytes) == [OK] * 8
    assert (unlinked, len(disk.take_evicted())) == ([], 2)
    assert_books_are_right(disk, folder)


def test_a_file_that_is_being_read_or_has_another_link_is_not_overwritten(
    start, folder, tmp_path, monkeypatch
):
    disk, evictions = start(MiB), iter([lambda: put(disk, ["b-0"], 600 * KiB) != [OK]])
    put(disk, ["a-0"], 600 * KiB)
    fail(monkeypatch, "preadv", errno.EIO, lambda *_: next(evictions, bool)())
    assert get(disk, ["a-0"], 600 * KiB) == [OK]

    (tmp_path / "backup").hardlink_to(shard_files(folder)["b-0"])
    assert put(disk, ["c-0"], 600 * KiB) == [OK]
    assert (tmp_path / "backup").read_bytes() == value("b-0", 600 * KiB).tobytes()
    assert_books_are_right(disk, folder)


def test_an_implausible_mtime_does_not_outrank_later_uses(start, folder):
    with closing(start()) as disk:
        put(disk, ["future-0"])
    os.utime(shard_files(folder)["future-0"], (1e10, 1e10))
    disk = start()
    for key in chain("a", 15):
        put(disk, [key])
    assert disk.exists(["future-0"]) == [MISSING]


def test_exists_and_status_answer_while_the_disk_is_stalled(start, monkeypatch):
    disk, stalled, resume = start(), threading.Event(), threading.Event()
    put(disk, ["a-0"])
    with monkeypatch.context() as patch:
        rename = os.rename
        patch.setattr(os, "rename", lambda *p: stalled.set() or (resume.wait(10) and rename(*p)))
        writer = threading.Thread(target=put, args=(disk, ["b-0"]))
        writer.start()
        assert stalled.wait(10)
        with monkeypatch.context() as no_io:
            for name in ("stat", "lstat", "open", "utime"):
                fail(no_io, name, errno.EIO)
            answers = disk.exists(["a-0", "b-0"]), disk.status()["shards"]
        resume.set()
        writer.join()
    assert answers == ([OK, MISSING], 1)
    assert disk.exists(["b-0"]) == [OK]


def test_foreign_files_are_left_alone_and_not_counted(start, folder):
    right = f"{zlib.crc32(b'a-') & 0xFF:02x}"
    names = ["v2/00/as2-00-0", "v2/incoming", "notes", "v1/notes", "v1/old/a-0", "v1/01"]
    names += [f"v1/{right}/a-0.bak", f"v1/{right}/a-1/inside", "v1/00/a-0"]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(200 * KiB))
    for name in ("incoming", "incoming-0"):
        (folder / "v1" / name).write_bytes(b"left by a kill")
    disk = start()
    assert not any(folder.glob("v1/incoming*"))
    assert disk.exists(["a-0", "a-1"]) == [MISSING, MISSING]
    assert [put(disk, [key])[0] for key in chain("b", 30)] == [OK] * 30
    assert disk.status()["shards"] >= 10
    disk.remove(["a-0", "a-1", "../notes"])
    assert put(disk, ["../../notes"]) == [FAILED]
    assert [(folder / name).stat().st_size for name in names] == [200 * KiB] * len(names)


def test_a_deleted_file_is_a_miss_and_is_stored_afresh(start, folder):
    disk = start()
    put(disk, ["read-0", "written-0"])
    for path in shard_files(folder).values():
        path.unlink()
    assert get(disk, ["read-0"]) + disk.exists(["read-0"]) == [MISSING, MISSING]
    assert put(disk, ["written-0"]) + get(disk, ["written-0"]) == [OK, OK]
    assert_books_are_right(disk, folder)


@pytest.mark.parametrize("size_bytes", [64 * KiB, 600 * KiB])
@pytest.mark.parametrize("left", [0, 4096])
def test_a_truncated_file_has_the_wrong_size(start, folder, size_bytes, left):
    disk = start()
    put(disk, ["a-0"], size_bytes)
    os.truncate(shard_files(folder)["a-0"], left)
    assert get(disk, ["a-0"], size_bytes) == [WRONG_SIZE]
    assert disk.remove(["a-0"]) + put(disk, ["a-0"]) + get(disk, ["a-0"]) == [OK] * 3
    assert_books_are_right(disk, folder)


@pytest.mark.parametrize("refused", ["never", "by fcntl", "by the call"])
def test_large_files_are_written_and_read_with_or_without_direct_io(start, monkeypatch, refused):
    def refuse(descriptor, command, flags):
        if flags:
            raise OSError(errno.EINVAL, "no O_DIRECT here")

    def is_direct(descriptor, *_):
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT

    if refused == "by fcntl":
        monkeypatch.setattr(fcntl, "fcntl", refuse)
    if refused == "by the call":
        fail(monkeypatch, "write", errno.EINVAL, is_direct)
        fail(monkeypatch, "preadv", errno.EINVAL, is_direct)
    disk, keys = start(16 * MiB), chain("a", 2)
    assert put(disk, keys, 4 * MiB + 64) + get(disk, keys, 4 * MiB + 64) == [OK] * 4


def test_the_disk_tier_recovers_from_the_deletion_of_its_folder(start, folder):
    disk = start()
    put(disk, ["a-0"])
    shutil.rmtree(folder)
    assert get(disk, ["a-0"]) + disk.exists(["a-0"]) == [MISSING, MISSING]
    assert put(scanned(disk), ["a-0"]) + get(disk, ["a-0"]) == [OK, OK]
    assert_books_are_right(disk, folder)
    with pytest.raises(StoreError, match="in use by another node"):
        start()


def test_the_disk_tier_does_not_use_a_recreated_folder_that_another_node_has_locked(start, folder):
    first = start()
    shutil.rmtree(folder)
    put(start(), ["theirs-0"])
    assert first.remove(["theirs-0"]) == [FAILED]
    with pytest.raises(StoreError, match="in use by another node"):
        wait_until(lambda: put(first, ["ours-0"]) != [FULL])
    assert list(shard_files(folder)) == ["theirs-0"]


@pytest.mark.parametrize("number", [errno.EIO, errno.EROFS])
def test_a_write_that_fails_halfway_loses_only_its_own_page(start, folder, monkeypatch, number):
    """Each shard takes two writes, and the second of every tenth fails."""
    disk, write, calls = start(4 * MiB), os.write, iter(range(1, 1000))
    monkeypatch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[: 40 * KiB]))
    fail(monkeypatch, "write", number, lambda *_: next(calls) % 20 == 0)
    keys = [f"p{page}-{shard}" for page in range(15) for shard in (0, 1)]
    assert put(disk, keys) == ([OK] * 8 + [FAILED] * 2) * 3
    assert get(disk, keys) == ([OK] * 8 + [MISSING] * 2) * 3
    assert_books_are_right(disk, folder)


@pytest.mark.parametrize("call", ["open", "utime", "fstat", "mkdir", "rename", "fstatvfs"])
def test_a_fault_at_any_step_of_a_write_leaves_nothing(start, folder, monkeypatch, call):
    disk = start()
    with monkeypatch.context() as patch:
        fail(patch, call, errno.EIO)
        assert put(disk, ["a-0"]) == [FAILED]
    assert disk.status()["used_bytes"] == du(folder)
    assert put(disk, ["a-0"]) == [OK]
    assert_books_are_right(disk, folder)


def test_under_a_quota_the_disk_tier_evicts_its_own_pages(start, folder, monkeypatch):
    disk, keys = start(64 * MiB), chain("a", 20)
    fail(monkeypatch, "write", errno.EDQUOT, lambda *_: len(shard_files(folder)) >= 5)
    assert [put(disk, [key])[0] for key in keys] == [OK] * 20
    assert get(disk, keys[-3:]) == [OK] * 3
    fail(monkeypatch, "write", errno.ENOSPC)
    assert put(disk, ["b-0"]) == [FULL]
    assert_books_are_right(disk, folder)


def test_writers_that_run_out_of_quota_do_not_wait_for_the_pages_queued_behind_them(
    start, monkeypatch
):
    """The only writer thread fails while the second put's page waits for that thread."""
    monkeypatch.setattr(store, "_NUM_WRITERS", 1)
    disk, has_failed = start(64 * MiB), threading.Event()

    def once_both_have_reserved(*_):
        wait_until(lambda: has_failed.is_set() or disk.room_bytes < 62 * MiB)
        has_failed.set()
        return True

    fail(monkeypatch, "write", errno.EDQUOT, once_both_have_reserved)
    threads = Threads(2, "put")
    puts = [threads.submit(partial(put, disk, [key], MiB)) for key in ("a-0", "b-0")]
    threads.close()
    assert [each.result(20) for each in puts] == [[FULL]] * 2


def test_files_that_cannot_be_deleted_still_count(start, folder, monkeypatch):
    disk, keys = start(), chain("a", 30)
    put(disk, ["stuck-0"])
    fail(monkeypatch, "unlink", errno.EIO, lambda path: str(path).endswith("stuck-0"))
    assert [put(disk, [key])[0] for key in keys] == [OK] * 30
    assert disk.remove(["stuck-0"]) == [FAILED]
    with monkeypatch.context() as patch:
        fail(patch, "unlink", errno.EROFS)
        assert put(disk, ["b-0"], 200 * KiB) == [FULL]
    assert get(disk, ["stuck-0", keys[-1]]) == [OK, OK]
    assert_books_are_right(disk, folder)


@pytest.mark.parametrize(("number", "then"), [(errno.EIO, MISSING), (errno.ENOMEM, OK)])
def test_an_unreadable_file_fails_only_its_own_read_and_is_removed_if_it_is_at_fault(
    start, monkeypatch, number, then
):
    disk, calls = start(), iter([False, True, False])
    put(disk, chain("a", 3))
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    with monkeypatch.context() as patch:
        fail(patch, "preadv", number, lambda *_: next(calls))
        assert get(disk, chain("a", 3)) == [OK, FAILED, OK]
    assert get(disk, chain("a", 3)) == [OK, then, OK]
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


def test_one_process_locks_a_folder_until_it_closes(start, folder):
    first = start()
    check(folder)
    with pytest.raises(StoreError, match=f"{folder} is in use by another node"):
        start()
    first.close()
    assert put(start(), ["a-0"]) == [OK]
    with pytest.raises(StoreError, match="closed"):
        put(first, ["b-0"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("file", "file is not a folder"), ("file/below", "Not a directory"), ("link", "not a folder")],
)
def test_check_names_what_is_wrong_with_a_folder(tmp_path, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("nowhere")
    with pytest.raises(SettingsError, match=f"^setting disk: .*{cause}$"):
        check(tmp_path / name)


def test_check_passes_a_disk_that_is_only_full(folder, monkeypatch):
    fail(monkeypatch, "mkdir", errno.ENOSPC)
    check(folder)
    with pytest.raises(StoreError, match="No space left"):
        DiskBackend(folder, MiB)
