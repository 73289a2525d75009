"""Test the oldest Python and libraries that pyproject.toml allows."""

import json

import pytest

from tests.release.installs import PYTHONS, environment, pip, python, uv
from tests.release.tour import tour

AS_OF = "2026-12-01"
"""For what those libraries depend on, so that each run installs the same."""


@pytest.fixture(scope="module")
def programs(repository, tmp_path_factory):
    programs = environment(tmp_path_factory.mktemp("oldest"), python(PYTHONS[0]))
    oldest = ["--resolution", "lowest-direct", "--exclude-newer", AS_OF, "--only-binary", ":all:"]
    uv("pip", "install", "-p", programs / "python", *oldest, "-r", repository / "pyproject.toml")
    return programs


def test_every_command_works_with_the_oldest_allowed_dependencies(programs, wheel, nodes):
    report = json.loads(pip(programs, "install", "-q", "--report", "-", wheel))
    assert [each["metadata"]["name"] for each in report["install"]] == ["ascend-store"]
    tour(programs, nodes)
