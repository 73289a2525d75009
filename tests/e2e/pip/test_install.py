import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]

CHECK = """
import importlib.util, numpy as np
from ascend_store import hostcopy
source, target = np.arange(9), np.zeros(9, int)
places = [hostcopy.Places.at(np.array([each.ctypes.data])) for each in (target, source)]
hostcopy.copy(*places, np.array([72]))
print(hostcopy.IS_NATIVE, target.sum(), importlib.util.find_spec("torch"))
"""


def test_the_package_installs_and_runs_without_a_compiler_or_torch(tmp_path, nodes):
    source, programs = tmp_path / "source", tmp_path / "venv" / "bin"
    shutil.copytree(
        ROOT / "ascend_store", source / "ascend_store", ignore=shutil.ignore_patterns("*.so")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    subprocess.run(
        [programs / "pip", "install", "-q", source],
        env=os.environ | {"CC": "no-such-compiler"},
        check=True,
    )

    def output(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    assert output(programs / "python", "-c", CHECK) == "False 36 None\n"
    nodes.serve()
    assert "64 MiB" in output(programs / "ascend-store", "status", "--dir", nodes.dir)


def test_the_example_runs(nodes):
    env = os.environ | {"ASCEND_STORE_DIR": str(nodes.dir), "ASCEND_STORE_MEMORY": "64MiB"}
    command = [sys.executable, ROOT / "examples" / "own_tensors.py"]
    runs = [subprocess.check_output(command, env=env, text=True) for _ in range(2)]
    assert runs == ["loaded 0 of 1000 tokens\n", "loaded 992 of 1000 tokens\n"]
