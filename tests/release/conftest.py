import shutil
import sys

import pytest

from tests.release.installs import ROOT, run, uv


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """Provide a repository with the working tree as one commit, without ignored files."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "--no-gpg-sign", "-m", "all"]):
        run(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    """Build the wheel from the source distribution, which checks that both are complete."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, repository)
    (wheel,) = folder.glob("*.whl")
    return wheel
