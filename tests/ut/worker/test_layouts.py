import numpy as np
import pytest
import torch

from ascend_store import UnsupportedError
from ascend_store.worker.devices import portable
from ascend_store.worker.kv_cache import KVCache
from ascend_store.worker.live_weights import sample_weights
from tests.support.devices.copy_plans import own_route
from tests.support.devices.tensor_layouts import BLOCKS, LAYOUTS, open_cache


def parts(layers):
    return [part for each in layers for part in (each if isinstance(each, list) else [each])]


def as_bytes(tensor):
    return tensor.unflatten(0, (BLOCKS, -1)).unsqueeze(-1).view(torch.uint8)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("saver", "loader"), [("cpu", "portable"), ("portable", "cpu")])
def test_blocks_round_trip_exactly_between_the_two_paths(layout, saver, loader, monkeypatch):
    monkeypatch.setattr(portable, "_STAGING_BYTES", 800)  # so that it takes several batches
    with torch.inference_mode():  # as vLLM makes its tensors
        source, target = (torch.randint(1, 256, (4096,), dtype=torch.uint8) for _ in range(2))
        expected = target.clone()
        for mine, theirs in zip(parts(layout(expected)), parts(layout(source)), strict=True):
            as_bytes(mine)[[0, 5, 2]] = as_bytes(theirs)[[4, 1, 3]]
    saving, loading = open_cache(layout(source), saver), open_cache(layout(target), loader)
    size = sum(layer.block_bytes for layer in saving.layout.layers[0].values())
    assert size * BLOCKS == sum(tensor.nbytes for tensor in parts(layout(source)))
    pool = np.zeros((3, size + 1), np.uint8)
    addresses = pool.ctypes.data + np.array([[2], [0], [1]]) * (size + 1)
    saving.device.save(own_route(saving), np.array([4, 1, 3]), addresses)
    loading.device.load(own_route(loading), np.array([0, 5, 2]), addresses)
    assert torch.equal(target, expected)
    assert not pool[:, -1].any()


def test_byte_orders_and_types_have_different_forms():
    raw = torch.zeros(4096, dtype=torch.uint8)
    forms = {
        name: open_cache(LAYOUTS[name](raw), "cpu").layout.layers[0]["layers.0"].form
        for name in ("LBHNC", "BLHNC", "LBNHC", "fp8")
    }
    assert forms["LBHNC"] == forms["BLHNC"]
    assert len(set(forms.values())) == 3


@pytest.mark.parametrize(
    ("tensor", "error"),
    [
        ({"k": torch.zeros(BLOCKS)}, "a dict, not a tensor"),
        (torch.zeros(2, BLOCKS, 8), "blocks in dimension 0"),
        (torch.zeros(BLOCKS, 0), "is empty"),
        (torch.zeros(BLOCKS, 1).expand(BLOCKS, 8), "overlaps itself"),
        (torch.zeros(99).as_strided((BLOCKS, 8), (4, 1)), "overlaps itself"),
        (torch.zeros(BLOCKS, 8).to_sparse(), "not plain strided"),
        (torch.zeros(5000, BLOCKS).T, "more than 4096 pieces"),
    ],
)
def test_an_unknown_layout_is_refused_by_name(tensor, error):
    with pytest.raises(UnsupportedError, match=f"layers.7.*{error}"):
        KVCache([{"layers.7": tensor}], [BLOCKS], 1)


def test_a_sample_of_the_weights_sees_each_parameter():
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.LayerNorm(512)).bfloat16()
    model.scale = torch.nn.Parameter(torch.tensor(1.0))
    model.transposed = torch.nn.Parameter(torch.zeros(300, 200).T)
    model.spaced = torch.nn.Parameter(torch.zeros(100)[::2])
    samples = [sample_weights(model), sample_weights(model)]
    for parameter in model.parameters():
        parameter.data += 1
        samples.append(sample_weights(model))
    assert samples[0] == samples[1] and len(set(samples)) == 8


def test_a_sample_of_the_weights_sees_each_row():
    model, samples = torch.nn.Embedding(32_000, 64), set()
    for row in (5, 6, 7, 31_998, 31_999):
        model.weight.data[row] += 1
        samples.add(sample_weights(model))
    assert len(samples) == 5
