import subprocess
import sys
from pathlib import Path

from tests.support.devices.tensor_layouts import LAYOUTS


def test_blocks_round_trip_through_a_device_that_is_not_the_cpu():
    command = [sys.executable, "-m", "tests.support.devices.fake_device"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    assert output == f"PortableDevice {len(LAYOUTS)}\n"
