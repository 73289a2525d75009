"""What an engine remembers of invalidations."""

from ascend_store.core.reasons import Mode
from ascend_store.scheduler.control_state import ControlState


def test_no_number_of_namespaces_brings_an_old_epoch_back():
    control = ControlState()
    for number in range(1000):
        control.update(f"namespace {number}", 7, Mode.ON)
    assert control.epoch("namespace 0") == 7
