"""The digest of weights in memory covers every byte of every parameter and persistent buffer."""

import threading
from concurrent.futures import CancelledError

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.worker import live_weights
from ascend_store.worker.live_weights import LiveDigest


def digest(model, **options):
    return LiveDigest([model], **options).future.result()


@pytest.fixture
def halfway(monkeypatch):
    """Provide two events: one is set after the first chunk is hashed, and one resumes hashing."""
    has_begun, may_go_on, chunks = threading.Event(), threading.Event(), live_weights._chunks

    def held(tensor):
        for chunk in chunks(tensor):
            yield chunk
            has_begun.set()
            assert may_go_on.wait(60)

    monkeypatch.setattr(live_weights, "_CHUNK_BYTES", 64)
    monkeypatch.setattr(live_weights, "_chunks", held)
    return has_begun, may_go_on


def test_a_distributed_tensor_is_hashed_by_its_local_part():
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        mesh, model, digests = init_device_mesh("cpu", (1,)), torch.nn.Module(), []
        for value in (1.0, 1.0, 2.0):
            model.weight = torch.nn.Parameter(DTensor.from_local(torch.full((4,), value), mesh))
            digests.append(digest(model))
    finally:
        torch.distributed.destroy_process_group()
    assert digests[0] == digests[1] != digests[2]


def test_weights_that_cannot_be_read_raise_nothing_on_the_engines_thread():
    live = LiveDigest([torch.nn.LazyLinear(1)])
    live.cancel()
    assert "uninitialized" in str(live.future.exception())


def test_one_element_of_any_tensor_changes_the_digest(monkeypatch):
    monkeypatch.setattr(live_weights, "_CHUNK_BYTES", 10_000)
    model = torch.nn.Linear(512, 512).bfloat16()
    model.scale = torch.nn.Parameter(torch.tensor(1.0))
    model.transposed = torch.nn.Parameter(torch.zeros(300, 200).T)
    model.spaced = torch.nn.Parameter(torch.zeros(300, 200)[:, ::2])
    model.register_buffer("k_scale", torch.ones(3))
    digests = [digest(model), digest(model)]
    for tensor in model.state_dict().values():
        for place in (0, 1, -1):
            tensor[(place,) * tensor.ndim] += 1
            digests.append(digest(model))
    assert digests[0] == digests[1] and len(set(digests)) == 1 + 6 * 3


def test_scratch_buffers_count_only_on_request():
    model = torch.nn.Linear(4, 4)
    model.register_buffer("workspace", torch.zeros(4), persistent=False)
    persistent, every = digest(model), digest(model, all_buffers=True)
    model.workspace += 1
    assert digest(model) == persistent and digest(model, all_buffers=True) != every


def test_a_transposed_view_of_the_same_bytes_has_a_different_digest():
    model = torch.nn.Linear(4, 4)
    before = digest(model)
    model.weight.data = model.weight.data.T
    assert digest(model) != before


def test_weights_that_change_while_they_are_hashed_have_no_digest(halfway):
    (has_begun, may_go_on), model = halfway, torch.nn.Linear(16, 16, bias=False)
    live = LiveDigest([model])
    assert has_begun.wait(60)
    with torch.no_grad():
        model.weight[0, 0] += 1
    may_go_on.set()
    with pytest.raises(UnreadableWeightsError, match="changed while"):
        live.future.result()


def test_cancel_returns_only_once_nothing_reads_the_weights(halfway):
    has_begun, may_go_on = halfway
    live = LiveDigest([torch.nn.Linear(16, 16, bias=False)])
    assert has_begun.wait(60)
    threading.Thread(target=lambda: live._is_cancelled.wait(60) and may_go_on.set()).start()
    live.cancel()
    assert live.future.done() and isinstance(live.future.exception(), CancelledError)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
def test_the_checksum_sees_any_one_element_and_any_two_that_trade_places(dtype):
    model = torch.nn.Module()
    unaligned = torch.arange(40_002).remainder(101).to(dtype)[1:]
    model.register_buffer("weight", unaligned)
    model.register_buffer("scale", torch.tensor(1.0))
    seen = {live_weights.checksum_weights(model)}
    for at in (0, 1, 20_000, 40_000):
        unaligned.data[at] += 1
        seen.add(live_weights.checksum_weights(model))
    for pair in ([8, 16], [24, 24 + 16_384]):
        unaligned.data[pair] = unaligned[pair[::-1]]
        seen.add(live_weights.checksum_weights(model))
    assert len(seen) == 7
    assert live_weights.checksum_weights(model) in seen
