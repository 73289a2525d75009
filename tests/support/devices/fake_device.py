"""A torch device that is not the CPU: its tensors have no host address, and mix with no others.

Registering it lasts for the process, so `test_device.py` runs this file as a program.
"""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from ascend_store.worker.kv_cache import KVCache
from tests.support.devices.copy_plans import named, own_route
from tests.support.devices.tensor_layouts import BLOCKS, LAYOUTS, open_cache

_setup_privateuseone_for_python_backend("fake")
DEVICE = torch.device("fake", 0)
aten = torch.ops.aten


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, memory: torch.Tensor) -> "Remote":
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            memory.shape,
            memory.stride(),
            memory.storage_offset(),
            dtype=memory.dtype,
            device=DEVICE,
        )
        tensor.memory = memory
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        tensors = [t for t in tree_flatten(args)[0] if isinstance(t, torch.Tensor)]
        assert func is aten.copy_.default or all(isinstance(t, Remote) for t in tensors), func
        result = func(*tree_map_only(Remote, lambda t: t.memory, args), **kwargs or {})
        return args[0] if func._schema.is_mutable else tree_map_only(torch.Tensor, Remote, result)


class Bus(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (aten._to_copy.default, aten.to.device, aten.to.dtype_layout):
            return Remote(args[0].clone())
        return func(*args, **kwargs or {})


class Event(torch.Event):
    def synchronize(self) -> None:
        """Do nothing, since work ends at once. torch's Python backend lacks only this method."""


if __name__ == "__main__":
    torch.Event = Event
    for name, layout in LAYOUTS.items():
        source, target = (torch.randint(1, 256, (4096,), dtype=torch.uint8) for _ in range(2))
        expected, ids = target.clone(), np.array([4, 1, 3])
        pages = np.zeros((2, 3, 2048), np.uint8)
        addresses = pages.ctypes.data + np.arange(6).reshape(2, 3, 1) * 2048
        saving, loading = (open_cache(layout(raw), "cpu") for raw in (source, expected))
        saving.device.save(own_route(saving), ids, addresses[0])
        loading.device.load(own_route(loading), ids, addresses[0])
        with Bus():
            cache = KVCache(
                [named(tree_map_only(torch.Tensor, Remote, list(layout(target))))], [BLOCKS], 1
            )
            device, route = cache.device, own_route(cache)
            device.mark()()
            device.load(route, ids, addresses[0])
            device.save(route, ids, addresses[1])
        assert torch.equal(target, expected) and np.array_equal(*pages), name
    print(type(device).__name__, len(LAYOUTS))
