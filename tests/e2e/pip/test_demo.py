import re
import subprocess

from tests.support.cli import run_demo
from tests.support.nodes import COMMAND


def test_the_demo_runs_on_a_real_model():
    assert "on transformers" in run_demo("--engine", "transformers")


def test_a_missing_model_gives_a_one_line_error(tmp_path):
    result = subprocess.run(
        [*COMMAND, "demo", "--model", tmp_path / "no"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert re.fullmatch(r"ascend-store: cannot load \S+/no: .*\n", result.stderr)
