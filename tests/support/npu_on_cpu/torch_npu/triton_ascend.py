"""Stands in for triton-ascend, so that the Triton kernels of vLLM and vllm-ascend run on the CPU.

A kernel runs in the first of these ways that can take it:

1. Two kernels that would loop over every token of a prompt are replaced by torch code, below.
2. The kernel's own source runs with NumPy (triton_numpy.py).
3. The kernel's own source runs in Triton's interpreter, which has the whole language but is slow.
"""

import os
from types import SimpleNamespace

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton import _utils
from triton.backends import Backend, backends
from triton.runtime import interpreter

from . import triton_numpy


class Driver:
    utils = SimpleNamespace(get_device_properties=lambda _: {"num_aicore": 1, "num_vectorcore": 2})

    @staticmethod
    def is_active():
        return True


backends.clear()
backends["ascend"] = Backend(None, Driver)

# The interpreter would copy each argument's whole storage to the host and back, and so undo what
# other threads write there meanwhile.
interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
interpreter.GridExecutor._restore_args_dev = lambda *args: None

_binary_op, _get_np_dtype = interpreter.InterpreterBuilder.binary_op, interpreter._get_np_dtype
_np_dtypes = {}


def _cached_np_dtype(dtype):
    """Remember each answer. The interpreter builds a table of all types for every load."""
    if dtype.name not in _np_dtypes:
        _np_dtypes[dtype.name] = _get_np_dtype(dtype)
    return _np_dtypes[dtype.name]


def _typed_binary_op(*args):
    """Give a comparison the type int1. With its operands' type, it could not be broadcast."""
    result = _binary_op(*args)
    if result.data.dtype == bool:
        result.dtype = tl.int1
    return result


def _arange(semantic, start, end, *, ret_ty=None):
    shape = tl.block_type(tl.int32, [end - start])
    return tl.tensor(semantic.builder.create_make_range(None, start, end), shape)


interpreter._get_np_dtype = _cached_np_dtype
interpreter.InterpreterBuilder.binary_op = _typed_binary_op
# On an NPU, a block's size need not be a power of two.
interpreter.TritonSemantic.arange, _utils.is_power_of_two = _arange, lambda size: True


def _triton_rope(q, _, k, *rest, IS_NEOX_STYLE, USE_COS_SIN, **options):
    """Apply the rotary embedding to queries and keys, [tokens, heads, size], in place."""
    assert USE_COS_SIN
    table, positions, width = rest[5], rest[7], rest[12]
    cos, sin = table[positions, None, :width].float().chunk(2, -1)
    for heads in (q[..., :width], k[..., :width]):
        a, b = heads.chunk(2, -1) if IS_NEOX_STYLE else (heads[..., ::2], heads[..., 1::2])
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin


def _fused_gdn_prepare(qkv, b, a, output, qkvz, ba, *sizes, **tiles):
    """Unpack the projections of a Gated DeltaNet layer, and clear the layer's output."""
    qkv[:] = qkvz[:, : qkv.shape[1]]
    b[:], a[:] = ba.chunk(2, 1)
    output.zero_()


_IN_TORCH = {"_triton_rope": _triton_rope, "fused_gdn_prepare_kernel": _fused_gdn_prepare}
_interpret = interpreter.InterpretedFunction.run


def _run(kernel, *args, grid, warmup, **kwargs):
    if warmup:
        return
    if kernel.__name__ in _IN_TORCH:
        _IN_TORCH[kernel.__name__](*args, **kwargs)
    elif triton_numpy.translate(kernel):
        triton_numpy.launch(kernel, grid, args, kwargs)
    else:
        _interpret(kernel, *args, grid=grid, warmup=False, **kwargs)


interpreter.InterpretedFunction.run = _run
