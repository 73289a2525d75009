"""A digest of a model's weights as they are in memory now."""

import hashlib
from math import prod

import numpy as np
import torch

from ascend_store.worker.devices import open_by_address
from ascend_store.worker.layout import has_private_format
from ascend_store.worker.routes import Route, Source

_SAMPLES = 4096
"""The fewest elements of each parameter. Every row gives at least one."""
_NZ_TILE_ROWS, _NZ_TILE_COLUMNS, _NZ_MIN_TILE_BYTES = 16, 16, 32


def sample_weights(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, parameter in sorted(model.named_parameters()):
        digest.update(f"{name} {parameter.dtype} {tuple(parameter.shape)}".encode())
        if parameter.numel():
            sample = _sample_storage if has_private_format(parameter) else _sample_elements
            digest.update(sample(parameter))
    return digest.hexdigest()[:32]


def _memory_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def _sample_elements(parameter: torch.Tensor) -> bytes:
    # In memory order, so that flattening a transposed weight copies nothing.
    ordered = parameter.detach().permute(_memory_order(parameter))
    flat, row = ordered.reshape(-1), ordered.shape[-1] if ordered.ndim else 1
    # Odd, so that it does not stay in one column.
    step = max(0, min(len(flat) // _SAMPLES, row) - 1) | 1
    return flat.unsqueeze(1).view(torch.uint8)[::step].cpu().numpy().tobytes()


def _sample_storage(parameter: torch.Tensor) -> bytes:
    """Read strips of a weight in an NPU's private format, by address and with no torch operator.

    An operator would first convert the whole weight, in memory that the KV cache has taken. It may
    also fault: vllm-ascend views int8 weights in the NZ format as int32.

    NZ stores each matrix as vertical strips, one after the other, with the rows padded to a
    multiple of 16. So one strip is a contiguous range that has some bytes of every row:

        the matrix       a b c        in memory    a a a b b b c c c
                         a b c                     ^^^^^ one strip
                         a b c

    Of a weight in any other private format, the same ranges are merely a sample.
    """
    *batch, num_rows, _ = [1, 1, *(parameter.shape[dim] for dim in _memory_order(parameter))]
    storage, num_matrices = parameter.untyped_storage(), prod(batch)
    matrix_bytes = max(1, storage.nbytes() // num_matrices)
    padded_rows = num_rows + -num_rows % _NZ_TILE_ROWS
    width_bytes = max(_NZ_MIN_TILE_BYTES, _NZ_TILE_COLUMNS * parameter.itemsize)
    strip_bytes = min(matrix_bytes, padded_rows * width_bytes)
    num_strips = matrix_bytes // strip_bytes
    num_sampled = min(num_strips, 1 + _SAMPLES // (num_matrices * num_rows))
    strip_starts = np.arange(num_sampled) * num_strips // num_sampled * strip_bytes
    matrix_starts = np.arange(0, storage.nbytes() - matrix_bytes + 1, matrix_bytes)
    offsets = (matrix_starts[:, None] + strip_starts).ravel()

    # To the device's copy, each strip is a block whose id is its offset in the storage.
    zero, size = np.array([0]), np.array([strip_bytes])
    route = Route(
        group=0,
        sources=(Source(0, (), strip_bytes),),
        starts=zero,
        addresses=np.array([storage.data_ptr()]),
        block_strides=np.array([1]),
        source_ids=zero,
        offsets=zero,
        sizes=size,
    )
    strips = np.empty((len(offsets), strip_bytes), np.uint8)
    device = open_by_address(parameter.device, copy_threads=1)
    device.mark()()
    device.save(route, offsets, strips.ctypes.data + np.arange(len(offsets))[:, None] * strip_bytes)
    return strips.tobytes()
