"""The digest of weight files covers every byte, and is cached only while that is safe."""

import json
import mmap
import os
import time
import zipfile

import pytest

from ascend_store.engines.fingerprint import (
    UnreadableWeightsError,
    digest_cache,
    in_background,
    weight_digest,
    weight_files,
    weight_files_digest,
)
from tests.support.weight_files import random_tensors, write_safetensors


def of(folder, *files):
    for i, tensors in enumerate(files):
        write_safetensors(folder / f"model-{i}.safetensors", tensors)
    return weight_files_digest(weight_files(folder))


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """Provide an empty digest cache that trusts the file system on which the tests run."""
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    with (home / "probe").open("w") as probe:
        kind = digest_cache._file_system_type(probe.fileno())
    monkeypatch.setattr(digest_cache, "_KEEP_CTIME", {kind})
    return home / "ascend-store" / "digests"


@pytest.fixture
def reads(monkeypatch):
    """Record the size of each read of tensor data."""
    sizes, preadv = [], os.preadv

    def counted(*args):
        sizes.append(num_read := preadv(*args))
        return num_read

    monkeypatch.setattr(os, "preadv", counted)
    return sizes


def test_the_digest_depends_on_content_and_not_on_the_path_or_the_split_into_files(tmp_path):
    tensors = random_tensors(0)
    first, *rest = tensors.items()
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "optimizer.pt").write_text("not weights")
    assert of(tmp_path / "a", tensors) == of(tmp_path / "b", dict(rest), dict([first]))
    assert of(tmp_path / "a") != of(tmp_path / "c", random_tensors(1))


def test_one_byte_anywhere_changes_the_digest(tmp_path, monkeypatch, reads):
    monkeypatch.setattr(weight_digest, "_CHUNK_BYTES", 300_000)
    monkeypatch.setattr(weight_digest, "_READ_BYTES", 70_000)
    others, digests = {f"bias.{i}": b"" for i in range(6000)}, set()
    places = (0, 69_999, 70_000, 299_999, 300_000, 777_777, 999_999)
    for place in places:
        weight = bytes(place) + b"\1" + bytes(999_999 - place)
        digests.add(of(tmp_path, others | {"up_proj": weight}))
    assert len(digests) == len(places) and sum(reads) == len(places) * 1_000_000


def test_one_byte_of_a_pytorch_file_changes_the_digest(tmp_path):
    digests = set()
    for last in (b"0", b"1"):
        with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
            archive.writestr(zipfile.ZipInfo("archive/data/0"), bytes(1000) + last)
        digests.add(of(tmp_path))
    assert len(digests) == 2


def test_the_digest_covers_an_index_that_chooses_between_two_sets_of_tensors(tmp_path):
    digests = set()
    for chosen in ("model-0.safetensors", "model-1.safetensors"):
        index = {"weight_map": dict.fromkeys(random_tensors(0), chosen)}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        digests.add(of(tmp_path, random_tensors(0), random_tensors(1)))
    assert len(digests) == 2


def test_a_second_start_reads_only_the_files_that_changed(tmp_path, cache, reads):
    first = of(tmp_path, random_tensors(0), {"head": bytes(50)})
    reads.clear()
    assert of(tmp_path) == first and not reads
    assert cache.stat().st_mode & 0o777 == 0o700
    write_safetensors(tmp_path / "model-1.safetensors", {"head": b"1" * 50})
    assert of(tmp_path) != first and sum(reads) == 50


def test_a_rewrite_that_keeps_the_size_and_the_mtime_is_noticed(tmp_path, cache):
    file, digests = tmp_path / "model-0.safetensors", set()
    of(tmp_path, {"weight": bytes(100)})
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    for value in range(20):  # Each write follows the previous digest as closely as possible.
        with file.open("r+b") as rewritten:
            rewritten.seek(-1, os.SEEK_END)
            rewritten.write(bytes([value]))
        os.utime(file, ns=times)
        digests.add(of(tmp_path))
    assert len(digests) == 20


def test_a_write_through_a_map_that_was_already_dirty_is_noticed(tmp_path):
    write_safetensors(path := tmp_path / "model.safetensors", {"weight": bytes(100)})
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[-1] = 1
        before = of(tmp_path)
        mapped[-1] = 2
        assert of(tmp_path) != before


def test_digests_are_not_cached_on_a_file_system_with_unreliable_timestamps(
    tmp_path, cache, reads, monkeypatch
):
    monkeypatch.setattr(digest_cache, "_file_system_type", lambda _: "squashfs")
    assert of(tmp_path, {"weight": bytes(100)}) == of(tmp_path) and sum(reads) == 200


@pytest.mark.parametrize("harm", ["cut", "altered", "open to others", "not a folder"])
def test_a_cache_that_cannot_be_trusted_costs_only_a_read(tmp_path, cache, reads, harm):
    expected = of(tmp_path, {"weight": bytes(100)})
    (entry,) = cache.iterdir()
    if harm == "cut":
        entry.write_bytes(entry.read_bytes()[:20])
    elif harm == "altered":
        entry.write_text(entry.read_text().replace("weight", "bias"))
    elif harm == "open to others":
        cache.chmod(0o777)
    else:
        entry.unlink()
        cache.rmdir()
        cache.write_text("")
    assert of(tmp_path) == expected and sum(reads) == 200


def test_many_engines_fill_the_cache_at_once(tmp_path, cache):
    write_safetensors(tmp_path / "model.safetensors", random_tensors(0))
    engines = [in_background(lambda: of(tmp_path)) for _ in range(16)]
    assert {engine.result() for engine in engines} == {of(tmp_path)}
    assert len(list(cache.iterdir())) == 1


def test_a_file_that_changes_while_it_is_hashed_has_no_digest(tmp_path, cache, monkeypatch):
    hash_range = weight_digest._hash_range

    def overtaken(*args):
        result = hash_range(*args)
        write_safetensors(tmp_path / "model-0.safetensors", {"weight": b"1" * 100})
        return result

    monkeypatch.setattr(weight_digest, "_hash_range", overtaken)
    with pytest.raises(UnreadableWeightsError, match="while they were hashed"):
        of(tmp_path, {"weight": bytes(100)})
    assert not list(cache.iterdir())


def test_a_cached_digest_is_not_used_for_weights_that_an_engine_loaded_earlier(tmp_path, cache):
    before_load_ns = time.time_ns()
    time.sleep(0.02)  # files are stamped by a coarser clock
    of(tmp_path, random_tensors(0))
    with pytest.raises(UnreadableWeightsError, match="while the engine started"):
        weight_files_digest(weight_files(tmp_path), before_load_ns)


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda data: data[:-10], "cut short"),
        (lambda _: b"version https://git-lfs", "not a safetensors"),
        (lambda _: b"", "cannot read"),
    ],
)
def test_damaged_weight_files_have_no_fingerprint(tmp_path, damage, error):
    write_safetensors(file := tmp_path / "model.safetensors", random_tensors(0))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UnreadableWeightsError, match=error):
        of(tmp_path)


def test_a_folder_without_weights_has_no_fingerprint(tmp_path):
    with pytest.raises(UnreadableWeightsError, match="no safetensors"):
        of(tmp_path)
