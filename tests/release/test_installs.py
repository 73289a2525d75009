"""Test the package as users install it, with the newest libraries."""

import json
import subprocess

import pytest

from tests.release.installs import PYTHONS, ROOT, environment, pip, python, uv
from tests.release.tour import Installed, tour
from tests.support.nodes import eventually

EXTRAS = "transformers,plot,redis"


@pytest.mark.parametrize("version", PYTHONS)
def test_every_command_works_from_the_wheel(version, wheel, nodes, tmp_path):
    programs = environment(tmp_path / "venv", python(version))
    uv("pip", "install", "-p", programs / "python", wheel)
    tour(programs, nodes)


def test_every_command_works_from_a_git_url(repository, nodes, tmp_path):
    programs = environment(tmp_path / "venv")
    pip(programs, "install", f"git+{repository.as_uri()}")
    tour(programs, nodes)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_features_that_the_extras_install_work(origin, wheel, repository, nodes, tmp_path):
    programs = environment(tmp_path / "venv")
    url = wheel.as_uri() if origin == "wheel" else f"git+file://localhost{repository}"
    pins = ROOT / "requirements-dev.txt"
    pip(programs, "install", "--no-compile", "-c", pins, f"ascend-store[{EXTRAS}] @ {url}")
    cli = Installed(programs, nodes)

    demo = json.loads(cli("demo --json"))
    assert demo["answers_match"] and demo["cold"]["reused"] == 0
    assert demo["num_tokens"] - 160 < demo["pooled"]["reused"] < demo["num_tokens"]
    assert "exact: 16 MiB" in cli("doctor --device --size 16MiB")

    request = {"timestamp": 0, "input_length": 1024, "output_length": 1, "hash_ids": [0, 1]}
    (tmp_path / "trace.jsonl").write_text(f"{json.dumps(request)}\n" * 2)
    cli("simulate trace.jsonl --blocks 2,4 --plot plot.svg")
    assert "<svg" in (tmp_path / "plot.svg").read_text()

    with cli.start("backend up redis --memory 64MiB --json", stdout=subprocess.PIPE) as backend:
        try:
            url = json.loads(backend.stdout.readline())["url"]
            nodes.process = cli.start(f"serve --memory 64MiB --backend {url} --fleet {url}")
            eventually(lambda: nodes.status().get("fleet", {}).get("state") == "up", 120)
            nodes.settled()
            assert "passed a write and read test" in cli("doctor")
        finally:
            backend.terminate()
