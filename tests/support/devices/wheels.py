"""The real wheels of torch-npu and vllm-ascend, which cannot be imported without an NPU.

`scripts/install-test-tools.sh` fetches them. Tests parse their files, or run single definitions.
"""

import ast
import builtins
import functools
import os
import zipfile
from pathlib import Path

import pytest

TORCH_NPU = ["torch_npu-2.10.0.post4", "torch_npu-2.13.0"]
STABLE, LATEST = VLLM_ASCEND = ["vllm_ascend-0.23.0", "vllm_ascend-0.35.0rc1"]


@functools.cache
def wheel(name):
    for folder in os.get_exec_path():
        for path in Path(folder).parent.glob(f"wheels/{name}-*.whl"):
            return Wheel(path)
    pytest.skip(f"needs {name}: see scripts/install-test-tools.sh")


class Wheel:
    def __init__(self, path):
        self._zip = zipfile.ZipFile(path)
        self.tree = functools.cache(lambda module: ast.parse(self.source(module)))

    def files(self, ending):
        return [name for name in self._zip.namelist() if name.endswith(ending)]

    def text(self, file):
        return self._zip.read(file).decode()

    def source(self, module):
        path = module.replace(".", "/")
        is_package = f"{path}/__init__.py" in self._zip.NameToInfo
        return self.text(f"{path}/__init__.py" if is_package else f"{path}.py")

    def find(self, module, *names):
        """Return the syntax tree of a definition. Each name is looked up inside the one before."""
        node = self.tree(module)
        for name in names:
            (node,) = (each for each in node.body if getattr(each, "name", None) == name)
        return node


class Lifted:
    """vllm-ascend's own code, in which a top-level statement runs only once its name is used.

    So the code that needs an NPU never runs. `given` replaces some names in every module.
    """

    def __init__(self, name, **given):
        self.wheel, self.given = wheel(name), given
        self.module = functools.cache(lambda module: _Module(self, module))

    def __call__(self, module, name):
        return getattr(self.module(f"vllm_ascend.{module}"), name)

    def method(self, module, owner, name):
        """Return a method as a plain function, for a class that cannot be instantiated."""
        module = self.module(f"vllm_ascend.{module}")
        node = self.wheel.find(module._name, owner, name)
        module._run(ast.FunctionDef(**vars(node) | {"decorator_list": []}))
        return module._names.pop(name)


class _Module:
    def __init__(self, package, name):
        self._package, self._name = package, name
        missing = type("Builtins", (dict,), {"__missing__": lambda _, key: self._define(key)})
        self._names = {"__name__": __name__}
        self._names["__builtins__"] = missing(vars(builtins), __import__=self._import)

    def __getattr__(self, name):
        try:
            return self._names[name] if name in self._names else self._define(name)
        except KeyError:
            raise AttributeError(f"{self._name} has no {name}") from None

    def _define(self, name):
        if name in self._package.given:
            return self._package.given[name]
        for node in self._package.wheel.tree(self._name).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                wanted = [a for a in node.names if (a.asname or a.name.split(".")[0]) == name]
                if wanted:
                    self._run(type(node)(**vars(node) | {"names": wanted}))
            elif name in _bound_by(node):
                self._run(node)
        return self._names[name]

    def _run(self, node):
        flags = __import__("__future__").annotations.compiler_flag
        exec(compile(ast.Module([node], []), self._name, "exec", flags), self._names)

    def _import(self, name, *args, **kwargs):
        if name.split(".")[0] == "vllm_ascend":
            return self._package.module(name)
        return __import__(name, *args, **kwargs)


def _bound_by(node):
    if isinstance(node, ast.If):  # such as one name for each version of vLLM
        is_for_types = getattr(node.test, "id", None) == "TYPE_CHECKING"
        return [] if is_for_types else [name for each in node.body for name in _bound_by(each)]
    if isinstance(node, ast.ImportFrom):
        return [alias.asname or alias.name for alias in node.names]
    targets = getattr(node, "targets", [getattr(node, "target", None)])
    return [getattr(node, "name", None), *(getattr(target, "id", None) for target in targets)]
