"""`torch.npu`: an Atlas A2 with eight devices. Its streams are in streams.py."""

import os
from types import SimpleNamespace

import torch

from .library import library
from .streams import (  # noqa: F401
    Stream,
    SyncLaunchStream,
    current_stream,
    side_stream_counts,
    stream,
    synchronize,
)

_TOTAL_BYTES = int(os.environ.get("NPU_ON_CPU_MEMORY_MIB", 512)) << 20


def _returns(value):
    """Make a function that takes any arguments and does nothing but return `value`."""
    return lambda *args, **kwargs: value


is_available = is_initialized = is_bf16_supported = _returns(True)
is_current_stream_capturing = _is_in_bad_fork = _returns(False)
empty_cache = reset_peak_memory_stats = set_stream = _returns(None)
manual_seed = manual_seed_all = set_compile_mode = graph_pool_handle = _returns(None)
device_count = _returns(8)
get_soc_version = _returns(223)
get_device_name = _returns("Ascend910B3")
get_amp_supported_dtype = _returns([torch.float16, torch.bfloat16])
config = SimpleNamespace()
memory = SimpleNamespace(NPUPluggableAllocator=object, MemPool=object)
NPUGraph = ExternalEvent = object
default_stream, Event = Stream, torch.Event


def get_device_properties(device=None):
    return SimpleNamespace(
        name=get_device_name(),
        uuid=f"npu-{_index(device)}",
        total_memory=_TOTAL_BYTES,
        cube_core_num=1,
        vector_core_num=2,
    )


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_device() if index is None else index


def current_device():
    return torch.accelerator.current_device_index()


def set_device(device):
    torch.accelerator.set_device_index(_index(device))


def device(device):
    return torch.accelerator.device_index(_index(device))


def memory_allocated(device=None):
    return library.allocated_bytes()


memory_reserved = max_memory_allocated = memory_allocated


def memory_stats(device=None):
    kinds, times = ("allocated", "reserved"), ("current", "peak")
    return {f"{kind}_bytes.all.{time}": memory_allocated() for kind in kinds for time in times}


def mem_get_info(device=None):
    return _TOTAL_BYTES - memory_allocated(), _TOTAL_BYTES


# torch's own versions of these would ask for a caching allocator.
for _module in (torch.accelerator, torch.accelerator.memory):
    _module.memory_stats, _module.get_memory_info = memory_stats, mem_get_info
    _module.empty_cache = _module.empty_host_cache = _module.reset_peak_memory_stats = empty_cache


def bytes_copied_by_cann():
    """Return how many bytes CANN's copies have moved over the bus. torch-npu has no such call."""
    counts = side_stream_counts()
    return counts["host_to_device_bytes"] + counts["device_to_host_bytes"]
