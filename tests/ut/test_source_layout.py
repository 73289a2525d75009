"""The source tree follows the layout rules that help a newcomer find things."""

import ast
import re
from collections import Counter, defaultdict

from tests.support.paths import ROOT
from tests.support.source_tree import imported_names, source_files

MAX_MODULES_PER_FOLDER = 15

# `ascend_store.backend` and its conformance suite export these, beside the admin API's `Client`.
PUBLIC_HOMONYMS = {"Client"}


def handwritten_modules():
    for module, path in source_files().items():
        if not module.endswith("_pb2"):
            yield module, ast.parse(path.read_text())


def test_no_folder_has_too_many_modules():
    paths = source_files().values()
    sizes = Counter(path.parent for path in paths if not path.name.startswith("__"))
    assert not [folder for folder, size in sizes.items() if size > MAX_MODULES_PER_FOLDER]


def test_every_package_and_module_says_what_it_is_for():
    assert not [module for module, tree in handwritten_modules() if not ast.get_docstring(tree)]


def test_a_class_name_has_one_meaning():
    modules_by_class = defaultdict(list)
    for module, tree in handwritten_modules():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                modules_by_class[node.name].append(module)
    repeated = {name: modules for name, modules in modules_by_class.items() if len(modules) > 1}
    assert repeated.keys() == PUBLIC_HOMONYMS, repeated


def test_the_unit_tests_mirror_the_source():
    unit_tests = ROOT / "tests" / "ut"
    for test_file in unit_tests.rglob("test_*.py"):
        folder = test_file.parent.relative_to(unit_tests)
        assert (ROOT / "ascend_store" / folder).is_dir() or str(folder) == "backends", test_file


def test_nothing_imports_a_test_module():
    assert not [
        f"{path.relative_to(ROOT)} imports {name}"
        for folder in ("tests", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
        if "npu_on_cpu" not in path.parts
        for name in imported_names(path.read_text())
        if name.startswith("tests.") and ".test_" in name
    ]


def test_no_test_name_starts_with_a_code():
    """A code such as `w8`, from a list outside the repository, tells a reader nothing."""
    assert not [
        f"{path.relative_to(ROOT)}::{name}"
        for path in (ROOT / "tests").rglob("*.py")
        for name in re.findall(r"def (test_[a-z]\d+_\w+)", path.read_text())
    ]
