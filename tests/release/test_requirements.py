"""Check the package's requirements against the registry's real metadata. Nothing is installed."""

import json

import pytest

from tests.release.installs import PYTHONS, environment, pip, uv

ASCEND_ONLY = """torch torch-npu torchvision torchaudio triton-ascend arctic-inference fastokens
memfabric-hybrid memcache-hybrid mindie-motor-coord"""
"""vllm-ascend pins builds of these that PyPI has no wheels of, so they are left out."""


def resolve(requirements, platform, version, *options):
    """Resolve the requirements using only wheels, and return each package's version."""
    target = ["--python-platform", platform, "--python-version", version, "--only-binary", ":all:"]
    bare = ["--no-annotate", "--no-header"]
    text = uv("pip", "compile", "-", *target, *bare, *options, input="\n".join(requirements))
    return dict(line.split("==") for line in text.splitlines() if "==" in line)


@pytest.mark.parametrize("version", PYTHONS)
def test_every_dependency_has_a_wheel_for_arm(version, repository):
    """glibc 2.28 is older than that of openEuler 22.03 and Ubuntu 22.04."""
    pins = resolve([], "aarch64-manylinux_2_28", version, repository / "pyproject.toml")
    assert {"grpcio", "msgspec", "numpy", "xxhash"} <= pins.keys()


@pytest.mark.parametrize(
    ("engine", "as_of"),
    [
        ("vllm==0.36.0", ""),
        ("vllm==0.35.0", ""),
        ("vllm==0.23.0", "2026-07-01"),
        ("vllm==0.35.0 vllm-ascend==0.35.0rc1", ""),
        ("vllm==0.23.0 vllm-ascend==0.23.0", "2026-09-01"),
        ("sglang==1.0.1", ""),
    ],
)
def test_pip_changes_nothing_that_an_engine_has_installed(engine, as_of, wheel, tmp_path):
    """An image that was built months ago has older libraries than pip would choose today."""
    options = ["--exclude-newer", as_of] if as_of else []
    if "ascend" in engine:
        (excluded := tmp_path / "excluded").write_text("\n".join(ASCEND_ONLY.split()))
        options += ["--excludes", excluded]
    pins = resolve(engine.split(), "x86_64-manylinux_2_35", "3.11", *options)
    assert {"grpcio", "protobuf", "numpy"} <= pins.keys()

    programs = environment(tmp_path / "venv")
    (site,) = programs.parent.glob("lib/*/site-packages")
    for name, version in pins.items():  # all that pip's resolver reads of an installed package
        (info := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    report = pip(programs, "install", "-q", "--dry-run", "--report", "-", f"{wheel}[redis]")
    new = {each["metadata"]["name"] for each in json.loads(report)["install"]}
    assert "ascend-store" in new
    assert not {name.lower().replace("_", "-") for name in new} & pins.keys()
