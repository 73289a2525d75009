import zipfile

import pytest

from ascend_store.scheduler import fingerprint as module
from ascend_store.scheduler.fingerprint import UnreadableWeightsError, fingerprint, weight_files
from tests.ut.checkpoints import random_tensors, write_safetensors


def of(folder, *files):
    for i, tensors in enumerate(files):
        write_safetensors(folder / f"model-{i}.safetensors", tensors)
    return fingerprint(weight_files(folder))


def test_w1_content_decides_and_neither_the_path_nor_the_files(tmp_path):
    tensors = random_tensors(0)
    first, *rest = tensors.items()
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "optimizer.pt").write_text("not weights")
    assert of(tmp_path / "a", tensors) == of(tmp_path / "b", dict(rest), dict([first]))
    assert of(tmp_path / "a") != of(tmp_path / "c", random_tensors(1))


def test_w1_every_tensor_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_WINDOWS", 8)  # as for a checkpoint far too large to read
    tensors, others = random_tensors(0, 20, 100_000), random_tensors(1, 20, 100_000)
    prints = {of(tmp_path, tensors | {name: others[name]}) for name in tensors}
    assert len(prints | {of(tmp_path, tensors)}) == 21


def test_w1_one_row_of_an_embedding_changes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_WINDOWS", 8)
    rows = [{"embed_tokens": bytes(1_500_000) + row + bytes(9000)} for row in (b"0", b"1")]
    assert of(tmp_path, rows[0]) != of(tmp_path, rows[1])


def test_one_byte_of_a_pytorch_file_changes_it(tmp_path):
    prints = set()
    for last in (b"0", b"1"):
        with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
            archive.writestr(zipfile.ZipInfo("archive/data/0"), bytes(1000) + last)
        prints.add(of(tmp_path))
    assert len(prints) == 2


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda data: data[:-10], "cut short"),
        (lambda _: b"version https://git-lfs", "not a safetensors"),
        (lambda _: b"", "cannot read"),
    ],
)
def test_a_damaged_checkpoint_has_no_fingerprint(tmp_path, damage, error):
    write_safetensors(file := tmp_path / "model.safetensors", random_tensors(0))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UnreadableWeightsError, match=error):
        of(tmp_path)


def test_a_folder_without_weights_has_none(tmp_path):
    with pytest.raises(UnreadableWeightsError, match="no safetensors"):
        of(tmp_path)
