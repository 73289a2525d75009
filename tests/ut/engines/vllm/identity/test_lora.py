"""How LoRA adapters are fingerprinted, also when their files change or hang."""

import threading
import time

import pytest

from ascend_store.engines.vllm.identity import lora as adapters_module
from ascend_store.engines.vllm.identity.lora import LoraFingerprints
from tests.support.nodes import eventually
from tests.support.vllm import fake_configs as fake
from tests.support.vllm.fake_configs import vllm_release  # noqa: F401
from tests.support.weight_files import random_tensors, write_safetensors


def write_adapter(folder, seed, config="{}"):
    write_safetensors(folder / "adapter_model.safetensors", random_tensors(seed, size=1000 + seed))
    (folder / "adapter_config.json").write_text(config)
    return str(folder)


def content(adapters, lora):
    """Return the adapter's fingerprint for a new request, once its files have been checked."""
    arrival, answers = time.monotonic(), []

    def is_answered():
        answers.append(adapters.content(lora, arrival))
        return adapters.pending_since(lora, arrival) is None

    eventually(is_answered)
    return answers[-1]


def test_a_lora_adapter_is_identified_by_its_content(tmp_path):
    adapters = LoraFingerprints(None, on_change=pytest.fail)
    paths = [
        write_adapter(tmp_path / "a", 0),
        write_adapter(tmp_path / "b", 0),
        write_adapter(tmp_path / "c", 1),
    ]
    paths.append(write_adapter(tmp_path / "d", 0, '{"lora_alpha": 2}'))
    a, b, c, d = (content(adapters, fake.LoRARequest("n", i, path)) for i, path in enumerate(paths))
    assert a == b and len({a, c, d, None}) == 4


def test_a_lora_adapter_rewritten_on_disk_is_untrusted_until_it_is_reloaded(tmp_path):
    changes = []
    adapters = LoraFingerprints(None, on_change=changes.append)
    lora = fake.LoRARequest("n", 1, write_adapter(tmp_path, 0))
    before = content(adapters, lora)
    write_adapter(tmp_path, 1)
    assert content(adapters, lora) is None and changes
    adapters.forget(1)
    assert content(adapters, lora) not in (None, before)


def test_a_lora_id_reused_for_another_adapter_is_untrusted(tmp_path):
    adapters = LoraFingerprints(None, on_change=lambda lora: None)
    assert content(adapters, fake.LoRARequest("a", 1, write_adapter(tmp_path / "a", 0)))
    assert content(adapters, fake.LoRARequest("b", 1, write_adapter(tmp_path / "b", 1))) is None


def test_the_fingerprint_covers_every_byte_of_a_lora_adapter(tmp_path):
    adapters, contents = LoraFingerprints(None, on_change=pytest.fail), set()
    for number, middle in enumerate((b"0", b"1")):
        folder = tmp_path / str(number)
        write_adapter(folder, 0)
        tensors = {f"lora.{i}": b"" for i in range(6000)}
        tensors["lora.A"] = bytes(300_000) + middle + bytes(700_000)
        write_safetensors(folder / "adapter_model.safetensors", tensors)
        contents.add(content(adapters, fake.LoRARequest("n", number, str(folder))))
    assert len(contents - {None}) == 2


def test_a_hung_mount_blocks_one_thread_and_never_the_caller(tmp_path, monkeypatch):
    mount_answers, callers, find = threading.Event(), [], adapters_module.local_folder

    def hang(name):
        callers.append(threading.current_thread())
        assert mount_answers.wait(60)
        return find(name)

    monkeypatch.setattr(adapters_module, "local_folder", hang)
    adapters = LoraFingerprints(None, on_change=pytest.fail)
    lora = fake.LoRARequest("n", 1, write_adapter(tmp_path, 0))
    for _ in range(100):
        assert adapters.content(lora, arrival := time.monotonic()) is None
        assert adapters.pending_since(lora, arrival) is not None
    eventually(lambda: callers)
    assert len(callers) == 1 and callers[0] is not threading.current_thread()
    mount_answers.set()
    assert content(adapters, lora)


def test_a_lora_adapter_rewritten_between_its_load_and_its_hash_has_no_fingerprint(tmp_path):
    adapters = LoraFingerprints(None, on_change=pytest.fail)
    lora, before_load_ns = fake.LoRARequest("n", 1, write_adapter(tmp_path, 0)), time.time_ns()
    time.sleep(0.02)  # files are stamped by a coarser clock
    write_adapter(tmp_path, 1)
    adapters.loaded(lora, before_load_ns)
    assert content(adapters, lora) is None
