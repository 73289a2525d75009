"""Hashes a model's weights as they are in memory, and detects changes to them.

Only `LiveDigest`, which hashes every byte, may identify weights in a namespace. It takes seconds
for a large model, so it runs in the background. The other functions detect that a digest is out of
date. `weights_stamp` and `sample_weights` take milliseconds. `checksum_weights` reads every byte,
and takes as long as one or two decode steps.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any

import numpy as np
import torch
import xxhash

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.core.math import cdiv
from ascend_store.core.namespace import digest
from ascend_store.utils.threads import in_background, parallel_map
from ascend_store.worker.copy_plan import CopyPlan, CopySource
from ascend_store.worker.devices import open_by_address
from ascend_store.worker.tensor_layout import has_private_format

NamedTensors = list[tuple[str, torch.Tensor]]

_NUM_THREADS = 4
_CHUNK_BYTES = 16 << 20
_COPY_BYTES = 64 << 10
_CHECKSUM_ROW_BYTES = 16 << 10
_SAMPLES = 4096
"""The fewest elements that a quick sample of the weights takes from each tensor that has that many.
The sample also takes at least one element from each row.
"""
_NZ_TILE_ROWS, _NZ_TILE_COLUMNS, _NZ_MIN_TILE_BYTES = 16, 16, 32


def weight_tensors(model: torch.nn.Module, all_buffers: bool = False) -> NamedTensors:
    """Return the model's parameters and its persistent buffers, such as KV scales, by name.

    Non-persistent buffers are left out by default, because serving engines use them as scratch
    space. `all_buffers` includes them, for Transformers, which keeps its rotary frequencies in such
    buffers.
    """
    named: dict[str, torch.Tensor] = dict(model.named_parameters())
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if all_buffers or name not in module._non_persistent_buffers_set:
                named[f"{prefix}.{name}"] = buffer
    return [part for name in sorted(named) for part in _plain_parts(name, named[name])]


class LiveDigest:
    """Hashes every byte of these models' weights, on threads and device streams of its own.

    Create it on the thread that runs the models, and not during a graph capture. Call `cancel`
    before the weights' memory is unmapped (as in sleep mode), and before anything may write to
    them.
    """

    def __init__(self, models: Sequence[torch.nn.Module], all_buffers: bool = False) -> None:
        self._is_cancelled = threading.Event()
        self.future: Future[str] = Future()
        """The future of the weights' digest. It raises if the weights could not be read, or if they
        changed during the hashing.
        """
        try:
            tensors = [named for model in models for named in weight_tensors(model, all_buffers)]
            devices = {tensor.device for _, tensor in tensors if tensor.device.type != "cpu"}
            streams = {device: _side_stream(device) for device in devices}
            stamp = weights_stamp(tensors)
        except Exception as error:  # An unusual kind of tensor must not crash the engine.
            self.future.set_exception(error)
        else:
            self.future = in_background(lambda: self._hash_all(tensors, streams, stamp))

    def cancel(self) -> None:
        """Stop hashing, and wait for the chunks that are being read. After this returns, no thread
        of this object reads the weights.
        """
        self._is_cancelled.set()
        self.future.exception()

    def _hash_all(
        self, tensors: NamedTensors, streams: dict[torch.device, Any], stamp: object
    ) -> str:
        def hash_one(named: tuple[str, torch.Tensor]) -> str:
            hasher = xxhash.xxh3_128(_label(*named))
            with _on_stream(named[1].device, streams.get(named[1].device)):
                for chunk in _chunks(named[1]):
                    if self._is_cancelled.is_set():
                        raise CancelledError
                    hasher.update(chunk.data)
            return hasher.hexdigest()

        hashes = parallel_map(hash_one, tensors, _NUM_THREADS)
        if weights_stamp(tensors) != stamp:
            raise UnreadableWeightsError("the weights changed while they were hashed")
        return digest(hashes)


def weights_stamp(tensors: NamedTensors) -> object:
    """Return a value that changes when a tensor is replaced or its version counter rises.

    This reads no weights. It misses a write through `.data` or to an inference tensor, because
    torch does not count those.
    """
    return [
        (name, tensor.data_ptr(), None if tensor.is_inference() else tensor._version)
        for name, tensor in tensors
    ]


def sample_weights(model: torch.nn.Module, all_buffers: bool = False) -> str:
    """Return a digest of a few bytes from every row of every weight tensor. It is quick, and
    changes if a whole row is rewritten, but it can miss smaller changes.
    """
    hasher = xxhash.xxh3_128()
    for name, tensor in weight_tensors(model, all_buffers):
        hasher.update(_label(name, tensor))
        if tensor.numel():
            sample = _sample_storage if has_private_format(tensor) else _sample_elements
            hasher.update(sample(tensor))
    return hasher.hexdigest()


def checksum_weights(model: torch.nn.Module, all_buffers: bool = False) -> str:
    """Return a checksum of every byte of the model's weights, computed on their own device.

    The bytes are viewed as a matrix of 64-bit words, and only the sums of its rows and columns
    leave the device. A change goes unseen only if it cancels out in every row and every column.
    A weight in an NPU's private format is sampled instead, since no torch op can read it in place.
    """
    hasher = xxhash.xxh3_128()
    parts: dict[torch.device, list[torch.Tensor]] = {}
    for name, tensor in weight_tensors(model, all_buffers):
        hasher.update(_label(name, tensor))
        if not tensor.numel():
            continue
        if has_private_format(tensor):
            hasher.update(_sample_storage(tensor))
            continue
        flat = tensor.detach().permute(_memory_order(tensor)).contiguous().view(-1)
        data = flat.unsqueeze(1).view(torch.uint8).view(-1)
        if data.storage_offset() % torch.int64.itemsize:
            data = data.clone()
        num_whole = len(data) - len(data) % _CHECKSUM_ROW_BYTES
        on_device = parts.setdefault(tensor.device, [])
        on_device.append(data[num_whole:])
        if num_whole:
            words = data[:num_whole].view(-1, _CHECKSUM_ROW_BYTES).view(torch.int64)
            on_device += [words.sum(dim).view(torch.uint8) for dim in (0, 1)]
    for on_device in parts.values():
        hasher.update(torch.cat(on_device).cpu().numpy().data)
    return hasher.hexdigest()


def _plain_parts(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors that hold a weight's bytes. A quantised weight may have several."""
    if hasattr(tensor, "__tensor_flatten__"):  # torchao's tensors, and DTensor
        for part in tensor.__tensor_flatten__()[0]:
            if isinstance(
                inner := getattr(tensor, part), torch.Tensor
            ):  # A DTensor also lists its mesh.
                yield from _plain_parts(f"{name}.{part}", inner)
        return
    yield name, tensor
    # bitsandbytes keeps its scales in attributes of the parameter.
    for owner, part in ((tensor, "SCB"), (getattr(tensor, "quant_state", None), "absmax")):
        if isinstance(scales := getattr(owner, part, None), torch.Tensor):
            yield f"{name}.{part}", scales


def _label(name: str, tensor: torch.Tensor) -> bytes:
    """Return the bytes that describe a tensor in a hash: its name, dtype, shape and memory order.

    The order matters, because a square matrix and its transposed view have the same bytes in
    memory.
    """
    order = [dim for dim in _memory_order(tensor) if tensor.shape[dim] > 1]
    return f"{name} {tensor.dtype} {tuple(tensor.shape)} {order}".encode()


def _side_stream(device: torch.device) -> Any:
    """Return a new device stream that starts after the work queued on the current stream, or None
    if this kind of device has no streams.
    """
    runtime = getattr(torch, device.type, None)
    if runtime is None or not hasattr(runtime, "Stream"):
        return None
    stream = runtime.Stream(device)
    stream.wait_stream(runtime.current_stream(device))
    return stream


def _on_stream(device: torch.device, stream: Any) -> AbstractContextManager[object]:
    """Bind this thread to the device, and return a context in which `stream` is current."""
    if stream is None:
        return nullcontext()
    runtime = getattr(torch, device.type)
    runtime.set_device(device)
    stream.synchronize()  # A copy by address uses another stream, so wait here.
    context: AbstractContextManager[object] = runtime.stream(stream)
    return context


def _memory_order(tensor: torch.Tensor) -> list[int]:
    """Return a tensor's dimensions from the largest stride to the smallest."""
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def _chunks(tensor: torch.Tensor) -> Iterator[np.ndarray]:
    """Yield all of a tensor's bytes as host arrays of bounded size."""
    if not tensor.numel():
        return
    if has_private_format(tensor):
        num_bytes = tensor.untyped_storage().nbytes()
        whole = num_bytes - num_bytes % _COPY_BYTES
        for start in range(0, whole, _CHUNK_BYTES):
            offsets = np.arange(start, min(start + _CHUNK_BYTES, whole), _COPY_BYTES)
            yield _read_storage(tensor, offsets, _COPY_BYTES)
        if whole < num_bytes:
            yield _read_storage(tensor, np.array([whole]), num_bytes - whole)
        return
    # Use memory order, so that flattening a transposed weight copies nothing.
    ordered = tensor.detach().permute(_memory_order(tensor))
    if ordered.is_contiguous():
        ordered = ordered.view(-1)
    num_rows = max(1, _CHUNK_BYTES * len(ordered) // (ordered.numel() * ordered.itemsize))
    for start in range(0, len(ordered), num_rows):
        flat = ordered[start : start + num_rows].contiguous().view(-1)
        yield flat.unsqueeze(1).view(torch.uint8).cpu().numpy()


def _sample_elements(tensor: torch.Tensor) -> bytes:
    """Return evenly spaced elements of a tensor, at least one from each row."""
    ordered = tensor.detach().permute(_memory_order(tensor))
    flat, row_length = ordered.reshape(-1), ordered.shape[-1] if ordered.ndim else 1
    # The step is odd, so that the samples do not all fall in one column.
    step = max(0, min(len(flat) // _SAMPLES, row_length) - 1) | 1
    return flat.unsqueeze(1).view(torch.uint8)[::step].cpu().numpy().tobytes()


def _sample_storage(tensor: torch.Tensor) -> bytes:
    """Return a sample of the bytes of a weight that is in an NPU's private format, such as
    FRACTAL_NZ. The sample includes some bytes of every row.

    NZ stores each matrix as vertical strips, one after the other, with the rows padded to a
    multiple of 16. So one strip is a contiguous range that has some bytes of every row:

        the matrix       a b c        in memory    a a a b b b c c c
                         a b c                     ^^^^^ one strip
                         a b c
    """
    *batch, num_rows, _ = [1, 1, *(tensor.shape[dim] for dim in _memory_order(tensor))]
    storage, num_matrices = tensor.untyped_storage(), prod(batch)
    matrix_bytes = max(1, storage.nbytes() // num_matrices)
    padded_rows = cdiv(num_rows, _NZ_TILE_ROWS) * _NZ_TILE_ROWS
    width_bytes = max(_NZ_MIN_TILE_BYTES, _NZ_TILE_COLUMNS * tensor.itemsize)
    strip_bytes = min(matrix_bytes, padded_rows * width_bytes)
    num_strips = matrix_bytes // strip_bytes
    num_sampled = min(num_strips, 1 + _SAMPLES // (num_matrices * num_rows))
    strip_starts = np.arange(num_sampled) * num_strips // num_sampled * strip_bytes
    matrix_starts = np.arange(0, storage.nbytes() - matrix_bytes + 1, matrix_bytes)
    wait_for_device = open_by_address(tensor.device, copy_threads=1).mark()
    wait_for_device()
    offsets = (matrix_starts[:, None] + strip_starts).ravel()
    return _read_storage(tensor, offsets, strip_bytes).tobytes()


def _read_storage(tensor: torch.Tensor, offsets: np.ndarray, size_bytes: int) -> np.ndarray:
    """Read `size_bytes` at each offset of a tensor's storage, by address and with no torch op.

    A torch op would first convert a weight in a private format, which needs memory that the KV
    cache has taken. It may also fault: vllm-ascend views int8 weights in the NZ format as int32.
    """
    # Present each range to the device as a block with stride 1, whose id is thus its offset.
    zero = np.array([0])
    plan = CopyPlan(
        group=0,
        sources=(CopySource(0, (), size_bytes),),
        starts=zero,
        addresses=np.array([tensor.untyped_storage().data_ptr()]),
        block_strides=np.array([1]),
        source_ids=zero,
        offsets=zero,
        sizes=np.array([size_bytes]),
    )
    ranges = np.empty((len(offsets), size_bytes), np.uint8)
    targets = ranges.ctypes.data + np.arange(len(offsets))[:, None] * size_bytes
    open_by_address(tensor.device, copy_threads=1).save(plan, offsets, targets)
    return ranges
