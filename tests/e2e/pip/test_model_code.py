"""A model's fingerprint covers its own code, wherever that comes from, but not its path."""

import importlib
import json
import shutil
import sys

import pytest
import transformers

from ascend_store.engines.fingerprint import model_classes, model_code_fields
from tests.support.models import build

_MODEL = """
import torch
from .rope import THETA

class Model(torch.nn.Module):
    def forward(self, x):
        return x * THETA
"""


def write_code(folder, theta):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "modeling.py").write_text(_MODEL)
    (folder / "rope.py").write_text(f"THETA = {theta}\n")
    return folder


def test_a_model_that_transformers_runs_is_identified_by_its_release():
    fields = model_code_fields(model_classes([build("llama")]), ())
    assert fields == {"transformers_version": transformers.__version__}


def test_the_fingerprint_covers_remote_code_and_the_files_that_it_imports(tmp_path, monkeypatch):
    loader = transformers.dynamic_module_utils
    monkeypatch.setattr(loader, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def fields(name, theta):
        folder = write_code(tmp_path / name, theta)
        kind = loader.get_class_from_dynamic_module("modeling.Model", str(folder))
        return model_code_fields(model_classes([kind()]), ())

    assert fields("a", 1) == fields("b", 1) != fields("c", 2)


def test_the_fingerprint_covers_a_processor_that_auto_map_takes_from_another_repository(
    tmp_path, monkeypatch
):
    repository, commit = tmp_path / "hub" / "models--org--code", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    auto_map = {"AutoImageProcessor": "org/code--modeling.Model"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"auto_map": auto_map}))
    codes = set()
    for theta in (1, 2):
        write_code(repository / "snapshots" / commit, theta)
        codes.add(model_code_fields([], (), [tmp_path])["model_code"])
    assert len(codes) == 2


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Provide a function that installs and imports a plugin package with a model class."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("our_plugin")]:
            del sys.modules[name]

    def install(theta):
        forget()
        shutil.rmtree(tmp_path / "our_plugin", ignore_errors=True)
        (write_code(tmp_path / "our_plugin", theta) / "__init__.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        return model_classes([importlib.import_module("our_plugin.modeling").Model()])

    yield install
    forget()


def test_the_fingerprint_covers_the_whole_package_of_a_plugins_model(plugin):
    first, again, other = (model_code_fields(plugin(theta), ()) for theta in (1, 1, 2))
    assert first == again != other
    assert model_code_fields(plugin(1), {"our_plugin"}) == {}


def test_a_class_with_no_file_is_fingerprinted_by_its_bytecode():
    def fields(factor):
        notebook = {"__name__": "notebook"}
        exec(f"class Model:\n    def forward(self, x):\n        return x * {factor}", notebook)
        return model_code_fields([notebook["Model"]], ())

    assert fields(1) == fields(1) != fields(2)
