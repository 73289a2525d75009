"""Runs a Triton kernel's own source with NumPy, many times faster than Triton's interpreter.

The interpreter takes every operation through the compiler's type checks, and vLLM's model runner
launches a dozen kernels in each step. That made the interpreter nine tenths of a decode step. Here
the kernel's function is called directly, with the name `tl` bound to `Language`, a small part of
`triton.language`. A kernel that needs more than that is left to the interpreter. Loads and stores
still go through the interpreter's own, which streams.py watches.

Two things differ from Triton: arithmetic on bfloat16 gives float32, and the random numbers are not
Philox's.
"""

import functools
import inspect
import itertools
import operator
from types import FunctionType, ModuleType

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

_NAMES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_NAMES += ("float16", "float32", "float64")
_FROM_NUMPY = {np.dtype(name): getattr(tl, name) for name in _NAMES} | {np.dtype(bool): tl.int1}
_FROM_TORCH = {getattr(torch, name): getattr(tl, name) for name in (*_NAMES, "bfloat16")}
_FROM_TORCH[torch.bool] = tl.int1
# NumPy has no bfloat16, so its values are held as float32.
_TO_NUMPY = {dtype.name: held for held, dtype in _FROM_NUMPY.items()} | {"bf16": np.dtype("f4")}


def _array(value):
    """Return a block's array, or a Python number as an array of the type that Triton gives it."""
    if isinstance(value, Block):
        return value.data
    if isinstance(value, bool):
        return np.bool_(value)
    if isinstance(value, float):
        return np.float32(value)
    return np.int32(value) if -(2**31) <= value < 2**31 else np.int64(value)


@functools.cache
def _common_type(*dtypes):
    """Apply Triton's promotion: floats beat integers, then the wider type wins, then unsigned."""
    return max(dtypes, key=lambda t: (t.kind == "f", t.kind != "b", t.itemsize, t.kind == "u"))


def _promoted(left, right):
    left, right = _array(left), _array(right)
    if left.dtype == right.dtype:
        return left, right
    dtype = _common_type(left.dtype, right.dtype)
    return left.astype(dtype, copy=False), right.astype(dtype, copy=False)


def _cast(value, dtype):
    data = _array(value).astype(_TO_NUMPY[dtype.name], copy=False)
    if dtype.name != "bf16":
        return data
    return torch.tensor(data, device="cpu").bfloat16().float().numpy()


def _divide_toward_zero(left, right):
    return (left - np.fmod(left, right)) // right


class Block:
    """A value in a kernel: a scalar, or an array with one element for each lane."""

    def __init__(self, data, dtype=None):
        self.data = data
        self.dtype = dtype or _FROM_NUMPY[data.dtype]

    @property
    def shape(self):
        return self.data.shape

    def to(self, dtype, bitcast=False):
        if dtype.is_ptr():
            return Pointer(self.data.astype(np.int64), dtype)
        if bitcast:
            assert tl.bfloat16 not in (self.dtype, dtype)
            return Block(self.data.view(_TO_NUMPY[dtype.name]))
        return Block(_cast(self, dtype), dtype)

    def __getattr__(self, name):
        """Offer each function of the language as a method too, as Triton does."""
        return functools.partial(getattr(Language, name), self)

    def __getitem__(self, index):
        return Block(self.data[index], self.dtype)

    def __bool__(self):
        return bool(self.data)

    def __index__(self):
        return int(self.data)

    def __neg__(self):
        return Block(-self.data, self.dtype)

    def __invert__(self):
        return Block(~self.data)


def _binary(function):
    def apply(left, right):
        if isinstance(right, Pointer):
            return NotImplemented
        return Block(function(*_promoted(left, right)))

    return apply


def _define_operators():
    arithmetic = ("add", "sub", "mul", "and", "or", "xor", "lshift", "rshift")
    functions = {name: getattr(operator, f"__{name}__") for name in arithmetic}
    functions |= {"floordiv": _divide_toward_zero, "mod": np.fmod}
    functions["truediv"] = lambda left, right: np.divide(left, right, dtype=np.float32)
    for name, function in functions.items():
        setattr(Block, f"__{name}__", _binary(function))
        setattr(Block, f"__r{name}__", _binary(lambda a, b, function=function: function(b, a)))
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Block, f"__{name}__", _binary(getattr(operator, name)))


_define_operators()


class Pointer:
    """One address in the host's memory, or one for each lane."""

    def __init__(self, addresses, dtype):
        self.addresses = addresses
        self.dtype = self.type = dtype

    def to(self, dtype):
        return Block(self.addresses).to(dtype)

    def __getitem__(self, index):
        return Pointer(self.addresses[index], self.dtype)

    def __add__(self, offsets):
        item_bytes = max(1, self.dtype.element_ty.primitive_bitwidth // 8)
        return Pointer(self.addresses + _array(offsets).astype(np.int64) * item_bytes, self.dtype)

    __radd__ = __add__

    def __sub__(self, offsets):
        return self + -offsets


def _lanes(pointer, mask, values):
    """Return the addresses, the mask and the values of an access, as the interpreter takes them."""
    dtype = pointer.dtype.element_ty
    values = _cast(values, dtype)
    if dtype.name == "bf16":
        values = (values.view(np.uint32) >> 16).astype(np.uint16)
    arrays = (pointer.addresses.view(np.uint64), _array(True if mask is None else mask), values)
    shape = np.broadcast(*arrays).shape
    arrays = [np.asarray(each) if each.shape == shape else np.full(shape, each) for each in arrays]
    return map(TensorHandle, arrays, (pointer.dtype, tl.int1, dtype))


def _unary(function):
    return lambda block: Block(function(_array(block)))


def _reduction(function):
    return lambda block, axis=None, keep_dims=False: Block(
        function(block.data, axis, keepdims=keep_dims)
    )


def _sum(data, axis, keepdims):
    return data.sum(axis, _common_type(data.dtype, np.dtype("i4")), keepdims=keepdims)


def _hash(seed, offset):
    """Return 64 well-mixed bits for each pair of a seed and an offset (SplitMix64's finaliser)."""
    seed, offset = (_array(each).astype(np.uint64) for each in (seed, offset))
    bits = seed * np.uint64(0xD1342543DE82EF95) + offset + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits


class Language:
    """What a kernel sees as `tl`. The class is only a namespace, and has no instances."""

    grid = program = (0, 0, 0)
    PropagateNan, dtype, pointer_type = tl.PropagateNan, tl.dtype, tl.pointer_type
    exp, log, sqrt, abs = map(_unary, (np.exp, np.log, np.sqrt, np.abs))
    rsqrt, sigmoid = _unary(lambda x: 1 / np.sqrt(x)), _unary(lambda x: 1 / (1 + np.exp(-x)))
    sum, min, argmax = map(_reduction, (_sum, np.min, np.argmax))
    static_range = range

    def program_id(axis):
        return Block(np.int32(Language.program[axis]))

    def num_programs(axis):
        return Block(np.int32(Language.grid[axis]))

    def load(pointer, mask=None, other=None, **cache_hints):
        addresses, mask, other = _lanes(pointer, mask, 0 if other is None else other)
        data = interpreter_builder.create_masked_load(
            addresses, mask, other, None, None, False
        ).data
        dtype = pointer.dtype.element_ty
        if dtype.name == "bf16":
            data = (data.astype(np.uint32) << 16).view(np.float32)
        return Block(data, dtype)

    def store(pointer, value, mask=None, **cache_hints):
        addresses, mask, values = _lanes(pointer, mask, value)
        interpreter_builder.create_masked_store(addresses, values, mask, None, None)

    def range(*bounds, **compiler_hints):
        return (Block(_array(index)) for index in range(*bounds))

    def arange(start, end):
        return Block(np.arange(int(start), int(end), dtype=np.int32))

    def full(shape, value, dtype):
        return Block(np.full(shape, _cast(value, dtype)), dtype)

    def zeros(shape, dtype):
        return Language.full(shape, 0, dtype)

    def cast(value, dtype):
        return (value if isinstance(value, Pointer) else Block(_array(value))).to(dtype)

    def reshape(block, shape):
        return Block(block.data.reshape(shape), block.dtype)

    def gather(block, index, axis):
        return Block(np.take_along_axis(block.data, index.data, axis), block.dtype)

    def where(condition, if_true, if_false):
        return Block(np.where(_array(condition), *_promoted(if_true, if_false)))

    def minimum(left, right, propagate_nan=None):
        return Block(np.minimum(*_promoted(left, right)))

    def maximum(left, right, propagate_nan=None):
        return Block(np.maximum(*_promoted(left, right)))

    def cdiv(dividend, divisor):
        return (dividend + divisor - 1) // divisor

    def max(block, axis=None, return_indices=False, keep_dims=False):
        largest = Block(block.data.max(axis, keepdims=keep_dims))
        return (largest, Language.argmax(block, axis, keep_dims)) if return_indices else largest

    def cumsum(block, axis=0):
        return Block(block.data.cumsum(axis, _common_type(block.data.dtype, np.dtype("i4"))))

    def randint(seed, offset):
        return Block(_hash(seed, offset).astype(np.int32))

    def rand(seed, offset):
        return Block((_hash(seed, offset) >> np.uint64(40)).astype(np.float32) / np.float32(2**24))

    def multiple_of(value, factor):
        return value

    def static_assert(condition, message=""):
        assert condition, message

    def debug_barrier():
        pass


for _name in (*_NAMES, "bfloat16", "int1"):
    setattr(Language, _name, getattr(tl, _name))


@functools.cache
def translate(kernel):
    """Return the kernel's function over `Language`, or None if it needs more of Triton."""
    function = kernel.fn
    names = {"range": Language.range}
    # These are the globals that the function uses, and all the attributes.
    for name in function.__code__.co_names:
        if name not in function.__globals__:
            if hasattr(tl, name) and not hasattr(Language, name):
                return None
            continue
        value = function.__globals__[name]
        if value is tl:
            value = Language
        elif isinstance(value, tl.constexpr):
            value = value.value
        elif isinstance(value, InterpretedFunction):
            if (value := translate(value)) is None:
                return None
        elif isinstance(value, ModuleType) or callable(value):
            return None
        names[name] = value
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


@functools.cache
def _constants(kernel):
    """Return the names of the kernel's parameters that are annotated as `tl.constexpr`."""
    annotations = inspect.get_annotations(kernel.fn)
    return {name for name, annotation in annotations.items() if "constexpr" in str(annotation)}


def _argument(value):
    if isinstance(value, torch.Tensor):
        return Pointer(np.int64(value.data_ptr()), tl.pointer_type(_FROM_TORCH[value.dtype]))
    if isinstance(value, tuple):
        return tuple(map(_argument, value))
    return Block(_array(value)) if isinstance(value, int | float | np.integer) else value


def launch(kernel, grid, args, kwargs):
    """Run each program of the grid in turn. Options for the compiler in `kwargs` are ignored."""
    given = dict(zip(kernel.arg_names, args, strict=False))
    given |= {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    function, constants = translate(kernel), _constants(kernel)
    arguments = {
        name: value if name in constants else _argument(value) for name, value in given.items()
    }
    Language.grid = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
    with np.errstate(all="ignore"):  # lanes that are masked off may overflow or divide by zero
        for program in itertools.product(*map(range, Language.grid)):
            Language.program = program
            function(**arguments)
