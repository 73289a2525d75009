import re
import subprocess

from tests.support.nodes import COMMAND


def run_demo(*arguments):
    result = subprocess.run([*COMMAND, "demo", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    reused, total = (
        int(n.replace(",", ""))
        for n in re.search(r"reused +(\S+) of (\S+)", result.stdout).groups()
    )
    assert total - 160 < reused < total
    assert re.search(r"Answers match +yes", result.stdout)
    return result.stdout


def test_the_demo_on_a_real_model():
    assert "on transformers" in run_demo("--engine", "transformers")


def test_a_model_that_is_not_there_is_one_line(tmp_path):
    result = subprocess.run(
        [*COMMAND, "demo", "--model", tmp_path / "no"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert re.fullmatch(r"ascend-store: cannot load \S+/no: .*\n", result.stderr)
