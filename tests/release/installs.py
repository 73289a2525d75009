"""Create fresh environments outside the checkout, and find the programs that make them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import home

ROOT = Path(__file__).parents[2]
PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]


def clean_env():
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}


def run(*command, status=0, env=None, **options):
    result = subprocess.run(
        list(map(str, command)), env=env or clean_env(), capture_output=True, text=True, **options
    )
    assert result.returncode == status and "Traceback" not in result.stderr, (
        f"{command}\n{result.stdout}\n{result.stderr}"
    )
    return result.stderr if status else result.stdout


def uv(*arguments, **options):
    from uv import find_uv_bin

    return run(find_uv_bin(), "--no-config", "--no-python-downloads", *arguments, **options)


def python(version):
    """Return that Python from the PATH or pyenv, or else install and cache conda-forge's."""
    name = f"python{version}"
    prefix = home.real_cache() / "ascend-store" / name
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = [shutil.which(name), *pyenv.glob(f"versions/{version}.*/bin/{name}")]
    for each in filter(None, [*found, *prefix.glob(f"bin/{name}")]):
        if not subprocess.run([each, "-V"], capture_output=True).returncode:  # a shim may fail
            return each
    run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python={version}")
    return prefix / "bin" / name


def environment(folder, interpreter=sys.executable):
    """Create a virtual environment, and return its `bin` folder."""
    run(interpreter, "-m", "venv", "--without-pip", folder)
    return folder / "bin"


def pip(programs, *arguments):
    """Run pip, which is what users install with. It resolves differently from uv."""
    return run(sys.executable, "-m", "pip", "--python", programs / "python", *arguments)
