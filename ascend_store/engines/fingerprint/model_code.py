"""Hashes the code that comes with a model, and that no engine version therefore identifies."""

import hashlib
import inspect
import json
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING

from ascend_store.core.errors import UnreadableWeightsError
from ascend_store.core.namespace import digest
from ascend_store.engines.fingerprint.files import changed_since
from ascend_store.engines.hugging_face import local_folder

if TYPE_CHECKING:
    import torch

_REMOTE_CODE = "transformers_modules"
"""The package into which Transformers imports the files of `trust_remote_code`."""
_CONFIGS = ("config.json", "*processor_config.json")


def model_classes(models: Iterable["torch.nn.Module"]) -> set[type]:
    """Return the classes of these models' modules, with their bases. This reads no file."""
    module_classes = {type(module) for model in models for module in model.modules()}
    return {base for cls in module_classes for base in cls.__mro__}


def model_code_fields(
    classes: Iterable[type],
    versioned_packages: Collection[str],
    remote_code_folders: Iterable[Path] = (),
    loaded_after_ns: int | None = None,
) -> dict[str, object]:
    """Return the namespace fields `model_code` and `transformers_version`, where they apply.

    `versioned_packages` are skipped, because their version is already in the namespace, as that of
    "vllm" is. `remote_code_folders` are the model's folders if `trust_remote_code` is on. Their
    configs can name code that runs in other processes, such as an image processor.

    This blocks while it reads files. It raises `UnreadableWeightsError` if it cannot read them, or
    if a package's source has changed since `loaded_after_ns`, a Unix time from before its import.
    """
    fields: dict[str, object] = {}
    skipped = {"torch", "transformers", *versioned_packages, *sys.stdlib_module_names}
    by_package: dict[str, list[type]] = {}
    for cls in classes:
        by_package.setdefault(cls.__module__.partition(".")[0], []).append(cls)
    if "transformers" in by_package:
        fields["transformers_version"] = sys.modules["transformers"].__version__
    parts: set[str] = set()
    try:
        for folder in remote_code_folders:
            parts.update(map(_file_digest, _with_imports(_auto_map_files(folder))))
        for package in by_package.keys() - skipped:
            package_classes = by_package[package]
            if package == _REMOTE_CODE:
                files = _with_imports(Path(inspect.getfile(cls)) for cls in package_classes)
            else:
                files = _package_files(package)
            parts.update(map(_file_digest, files), map(_class_digest, package_classes))
            # Transformers copies remote code while it loads it, so those files are always new.
            if (
                package != _REMOTE_CODE
                and loaded_after_ns
                and changed_since(files, loaded_after_ns)
            ):
                raise UnreadableWeightsError(f"{package} changed while the engine started")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UnreadableWeightsError(f"cannot read the model's code: {error}") from None
    if parts:
        fields["model_code"] = digest(sorted(parts))
    return fields


def _auto_map_files(folder: Path) -> Iterator[Path]:
    """Yield the source files of the config and processor classes in the model's `auto_map`.

    Model classes are skipped here. They are hashed only if they were loaded, since an engine may
    use its own implementation instead.
    """
    for config in (path for pattern in _CONFIGS for path in folder.glob(pattern)):
        for auto_class, references in (
            json.loads(config.read_bytes()).get("auto_map") or {}
        ).items():
            if auto_class.startswith(("AutoModel", "AutoTokenizer")):
                continue
            for reference in filter(
                None, [references] if isinstance(references, str) else references
            ):
                repository, _, name = reference.rpartition("--")
                file = name.rpartition(".")[0] + ".py"
                try:
                    source = local_folder(repository, marker_files=[file]) if repository else folder
                except UnreadableWeightsError:
                    continue  # it was never downloaded, so it does not run
                if (source / file).exists():
                    yield source / file


def _with_imports(files: Iterable[Path]) -> list[Path]:
    """Return these remote code files, plus every file that they import from their repository."""
    found = set(files)
    for file in list(found):
        from transformers.dynamic_module_utils import get_relative_import_files

        found.update(map(Path, get_relative_import_files(file)))
    return sorted(found)


def _package_files(name: str) -> list[Path]:
    """Return all the source files of an imported package or module, or an empty list if it has
    none, as in a notebook. All files count, because the package's classes may call code in any of
    them.
    """
    package = sys.modules.get(name)
    if folders := getattr(package, "__path__", None):
        return [path for folder in folders for path in Path(folder).rglob("*.py")]
    file = getattr(package, "__file__", None)  # a notebook has none
    return [Path(file)] if file and Path(file).is_file() else []


def _file_digest(path: Path) -> str:
    return digest(path.name, hashlib.sha256(path.read_bytes()).hexdigest())


def _class_digest(cls: type) -> str:
    """Return a digest of a class's name and of its methods' bytecode. The bytecode is hashed rather
    than the source, because the source file may have changed after the import.
    """
    members = {name: getattr(member, "__func__", member) for name, member in vars(cls).items()}
    methods = {
        name: _bytecode_as_json(getattr(inspect.unwrap(member), "__code__", None))
        for name, member in members.items()
        if inspect.isfunction(member)
    }
    return digest(cls.__qualname__, methods)


def _bytecode_as_json(constant: object) -> object:
    """Return bytecode or one of its constants as JSON values, with no path and no line number."""
    if isinstance(constant, CodeType):
        return [constant.co_code.hex(), constant.co_names, _bytecode_as_json(constant.co_consts)]
    if isinstance(constant, tuple):
        return [_bytecode_as_json(item) for item in constant]
    if isinstance(constant, frozenset):
        return sorted(map(repr, constant))
    return repr(constant)
