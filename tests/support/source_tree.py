"""Reads the project's modules and their imports, without running any of them."""

import ast
from functools import cache

from tests.support.paths import ROOT


def module_name(path, root):
    parts = path.relative_to(root).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


@cache
def source_files():
    """Return the path of each module of the package and of the backends, by its name."""
    return {
        module_name(path, root): path
        for root in (ROOT, ROOT / "backends")
        for path in sorted(root.glob("ascend_store*/**/*.py"))
    }


def imported_names(source):
    """Yield the dotted name of all that is imported, also in functions and for type checkers."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "the project has no relative imports"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def defining_module(name):
    """Return the project's module that a dotted name lies in, or None for a library's name."""
    while name and name not in source_files():
        name = name.rpartition(".")[0]
    return name or None


@cache
def import_graph():
    """Return the project's modules that each of its modules imports."""
    return {
        module: set(map(defining_module, imported_names(path.read_text()))) - {None, module}
        for module, path in source_files().items()
    }


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)
