"""The tests that every backend must pass, built-in or third-party. This package needs pytest.

    class TestMine(Conformance):
        driver = MyDriver

For a store with no servers, subclass `DataConformance` instead, and define the fixture `backend`.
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
