"""Test the epochs that an engine remembers from invalidations."""

from ascend_store.core.reasons import Mode
from ascend_store.scheduler.control_state import ControlState


def test_an_old_epoch_never_returns_however_many_namespaces_there_are():
    control = ControlState()
    for number in range(1000):
        control.update(f"namespace {number}", 7, Mode.ON)
    assert control.epoch("namespace 0") == 7
