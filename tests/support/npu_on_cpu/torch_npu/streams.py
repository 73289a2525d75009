"""Streams that run as late as the waits of their users allow, so a missing wait gives wrong bytes.

A `SyncLaunchStream` is a side stream. CANN's copies and Triton's kernels are only queued on it, and
run when somebody waits for that stream or for the whole device.

Every other stream is the engine's. Its operators run at once, because the next one needs their
results. They are late only as a side stream sees them: device.cpp logs which bytes each one writes,
and a write has happened for a thread once that thread has waited for a later event. If a side
stream touches bytes whose latest write the queueing thread had not waited for, the access is lost.
A read then gets zeros or leaves its target stale, as if it had come before the write. A write is
dropped, as if the engine's had landed on top of it.

That is stricter than an NPU, where another thread's wait or plain luck would do. So a missing wait
shows on every run.
"""

import contextlib
import ctypes
import logging
import threading
from collections import Counter, deque
from functools import partial

import torch

from . import triton_ascend  # noqa: F401  (it must set Triton up before anything imports that)
from .library import QueueCopy, library

# isort: split
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

logger = logging.getLogger(__name__)

_COPY_KINDS = {1: "host_to_device", 2: "device_to_host", 3: "device_to_device"}
_counts = Counter()
_side_streams = []

# Triton's interpreter keeps its state in globals, so one kernel runs at a time.
_interpreter_lock = threading.RLock()


class _ThreadState(threading.local):
    side_stream = None
    """The current stream, if it is a side stream."""
    awaited_write = None
    """While a side stream's work runs: the latest write that its queueing thread had waited for."""


_thread = _ThreadState()


def side_stream_counts():
    """Return how much this process has queued on side streams so far.

    The keys are the kinds of CANN's copies, such as `host_to_device`, the same with `_bytes`,
    `kernels`, torch's `operators`, and `lost_accesses`.
    """
    return Counter(_counts, operators=library.side_operator_count())


class Stream(torch.Stream):
    """The engine's stream. All instances are the same one."""

    npu_stream = 0

    def __new__(cls, device=None, priority=0):
        index = device if isinstance(device, int | None) else torch.device(device).index
        if index is None:
            index = torch.accelerator.current_device_index()
        return super().__new__(cls, torch.device("npu", index))

    def __init__(self, device=None, priority=0):
        pass


class SyncLaunchStream(Stream):
    """A side stream. Its handle, `npu_stream`, counts from 1."""

    def __init__(self, device=None, priority=0):
        self._queued, self._running = deque(), threading.Lock()
        _side_streams.append(self)
        self.npu_stream = len(_side_streams)

    def queue(self, work):
        self._queued.append((work, library.latest_awaited_write()))

    def synchronize(self):
        with self._running:
            while self._queued:
                work, _thread.awaited_write = self._queued.popleft()
                num_lost = _counts["lost_accesses"]
                try:
                    work()
                finally:
                    _thread.awaited_write = None
                if _counts["lost_accesses"] > num_lost:
                    logger.warning("a side stream raced with a write on the engine's stream")


def current_stream(device=None):
    return _thread.side_stream or Stream(device)


@contextlib.contextmanager
def stream(stream):
    def switch_to(side_stream):
        _thread.side_stream = side_stream
        library.set_on_side_stream(side_stream is not None)

    before = _thread.side_stream
    switch_to(stream if isinstance(stream, SyncLaunchStream) else None)
    try:
        yield
    finally:
        switch_to(before)


def synchronize(device=None):
    torch.accelerator.synchronize()
    for side_stream in _side_streams:
        side_stream.synchronize()


def _is_lost(start, end):
    """Return whether the side stream that is running must lose its access to these bytes."""
    is_lost = library.latest_write(start, end) > _thread.awaited_write
    if is_lost:
        _counts["lost_accesses"] += 1
    return is_lost


# CANN's copies.


def _copy(target, source, size):
    if not _is_lost(source, source + size) and not _is_lost(target, target + size):
        ctypes.memmove(target, source, size)


@QueueCopy
def _queue_copy(handle, target, source, size, kind):
    if not handle:
        return 107000  # ACL_ERROR_RT_PARAM_INVALID: the pool must not copy on the engine's stream
    _counts.update({_COPY_KINDS[kind]: 1, f"{_COPY_KINDS[kind]}_bytes": size})
    _side_streams[handle - 1].queue(partial(_copy, target, source, size))
    return 0


library.set_copy_queue(_queue_copy)


# Triton's kernels.

_run_kernel = InterpretedFunction.run
_load, _store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store


def _launch(kernel, *args, **kwargs):
    def run():
        with _interpreter_lock:
            return _run_kernel(kernel, *args, **kwargs)

    if _thread.side_stream is None:
        return run()
    _counts["kernels"] += 1
    return _thread.side_stream.queue(run)


def _extent(pointers, mask):
    """Return the start and the end of the bytes that an access spans, and how many it touches."""
    addresses = pointers.data if mask.data.all() else pointers.data[mask.data.astype(bool)]
    if not addresses.size:
        return 0, 0, 0
    item_bytes = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    return int(addresses.min()), int(addresses.max()) + item_bytes, addresses.size * item_bytes


def _side_stream_mask(pointers, mask):
    start, end, _ = _extent(pointers, mask)
    assert start == end or library.is_device_memory(start, end - start), "not the device's memory"
    return TensorHandle(mask.data & False, mask.dtype) if _is_lost(start, end) else mask


def _late_load(builder, pointers, mask, *args, **kwargs):
    if _thread.awaited_write is not None:
        mask = _side_stream_mask(pointers, mask)
    return _load(builder, pointers, mask, *args, **kwargs)


def _late_store(builder, pointers, value, mask, *args, **kwargs):
    if _thread.awaited_write is not None:
        mask = _side_stream_mask(pointers, mask)
    elif mask.data.shape == pointers.data.shape:
        start, end, num_bytes = _extent(pointers, mask)
        # As when blocks are zeroed. A store with gaps is not logged, and so is never late.
        if num_bytes == end - start and library.is_device_memory(start, num_bytes):
            library.add_write(start, end)
    return _store(builder, pointers, value, mask, *args, **kwargs)


InterpretedFunction.run = _launch
InterpreterBuilder.create_masked_load = _late_load
InterpreterBuilder.create_masked_store = _late_store
