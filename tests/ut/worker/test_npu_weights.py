"""Test digests and samples of weights in the NZ format, which no torch operator may touch."""

import sys
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import pad

from ascend_store.worker import live_weights
from tests.support.devices.fake_npu import FakeNpu

_STAMP = ("data_ptr", "is_inference", "_version")


class NzWeight:
    """A weight in tiled NZ storage that has a tensor's attributes but none of its operators."""

    device = namedtuple("Device", "type")("npu")

    def __init__(self, values, viewed_as, tile_columns):
        described = values.view(viewed_as)
        for name in ("dtype", "shape", "ndim", "itemsize", "stride", "numel", *_STAMP):
            setattr(self, name, getattr(described, name))
        num_rows, num_columns = values.shape[-2:]
        padded = pad(values, (0, -num_columns % tile_columns, 0, -num_rows % 16))
        self.tiled = padded.unflatten(-1, (-1, tile_columns)).transpose(-2, -3).contiguous()
        self.untyped_storage = self.tiled.untyped_storage


@pytest.fixture
def npu(monkeypatch):
    fake = FakeNpu()
    device = fake.open()
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(get_npu_format=lambda _: 29))
    monkeypatch.setattr(live_weights, "open_by_address", lambda *_, **__: device)
    return fake


def model_of(npu, weight):
    npu.memory = [weight.tiled]
    return SimpleNamespace(named_parameters=lambda: [("w", weight)], named_modules=list)


def sample(npu, weight):
    return live_weights.sample_weights(model_of(npu, weight))


def test_a_digest_of_the_raw_storage_sees_each_byte(npu, monkeypatch):
    monkeypatch.setattr(live_weights, "_CHUNK_BYTES", 128 << 10)
    values = torch.randint(100, (3, 330, 400), dtype=torch.int8)

    def digest():
        model = model_of(npu, NzWeight(values, torch.int32, 32))
        return live_weights.LiveDigest([model]).future.result()

    digests = [digest(), digest()]
    for element in ((0, 0, 0), (1, 100, 177), (2, 7, 45), (2, 329, 399)):
        values[element] += 1
        digests.append(digest())
    assert digests[0] == digests[1] and len(set(digests)) == 5
    assert not npu.errors


@pytest.mark.parametrize(
    ("shape", "dtype", "viewed_as", "tile_columns"),
    [
        pytest.param((3, 40, 200), torch.int8, torch.int32, 32, id="W4A8 experts"),
        pytest.param((33, 100), torch.int8, torch.int8, 32, id="W8A8"),
        pytest.param((50, 72), torch.bfloat16, torch.bfloat16, 16, id="bfloat16"),
        pytest.param((20, 40), torch.float32, torch.float32, 16, id="float32"),
        pytest.param((20, 6), torch.int32, torch.int32, 8, id="narrower than a tile"),
    ],
)
def test_a_sample_of_the_raw_storage_sees_each_row(
    npu, monkeypatch, shape, dtype, viewed_as, tile_columns
):
    monkeypatch.setattr(live_weights, "_SAMPLES", 1)  # one strip, as of a real model's weights
    values = torch.randint(100, shape).to(dtype)
    samples = [sample(npu, NzWeight(values, viewed_as, tile_columns)) for _ in range(2)]
    for row in values.view(-1, shape[-1]):
        row += 1
        samples.append(sample(npu, NzWeight(values, viewed_as, tile_columns)))
    assert samples[0] == samples[1] and len(set(samples)) == len(samples) - 1
    assert not npu.errors


def test_only_a_small_part_of_a_large_weight_is_read(npu):
    values = torch.zeros(2, 4096, 2048, dtype=torch.int8)
    sample(npu, NzWeight(values, torch.int32, 32))
    assert sum(npu.transfers) == 2 * 4096 * 64


def test_a_sample_waits_for_an_update_that_is_still_queued(npu):
    values = torch.zeros(16, 64, dtype=torch.int8)
    weight = NzWeight(values, torch.int8, 32)
    npu.compute(lambda: weight.tiled.add_(1))
    assert sample(npu, weight) == sample(npu, NzWeight(values + 1, torch.int8, 32))
