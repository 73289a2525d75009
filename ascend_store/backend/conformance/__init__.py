"""The tests that every backend must pass, ours or a third party's. This package needs pytest.

    class TestMine(Conformance):
        driver = MyDriver

A store with no servers subclasses `DataConformance`, and writes the fixture `backend`.
"""

from ascend_store.backend.conformance.client import (
    FAILED,
    FULL,
    MISSING,
    OK,
    Client,
    KiB,
    MiB,
    expect,
    new_values,
)
from ascend_store.backend.conformance.data import DataConformance
from ascend_store.backend.conformance.faults import Child, Conformance

__all__ = [
    "FAILED",
    "FULL",
    "MISSING",
    "OK",
    "Child",
    "Client",
    "Conformance",
    "DataConformance",
    "KiB",
    "MiB",
    "expect",
    "new_values",
]
