"""With this folder on PYTHONPATH, SGLang imports beside a CPU build of torch."""

import sys
from functools import partial
from importlib.machinery import ModuleSpec


def _refuse(name, *args, **kwargs):
    raise NotImplementedError(f"{name} needs a GPU")


def _kernel(module, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return partial(_refuse, f"{module}.{name}")


class _Importer:
    """sgl_kernel has no wheel for the CPU. Here each of its names imports, and none runs."""

    def find_spec(self, name, path=None, target=None):
        if name == "torchvision":
            self._declare_operators()
        is_kernels = name.partition(".")[0] == "sgl_kernel"
        if is_kernels and not name.endswith(".scalar_type"):  # SGLang does without that one
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = partial(_kernel, module.__name__)

    def _declare_operators(self):
        """torchvision's wheel is for CUDA. Its import goes through once these two have a name."""
        import torch

        if not hasattr(torch.ops.torchvision, "nms"):
            for name in ("nms", "qnms"):
                torch.library.define(
                    f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor"
                )


sys.meta_path.insert(0, _Importer())
