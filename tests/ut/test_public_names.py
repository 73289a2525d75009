"""The Python names that the manual of a released version shows keep working."""

from importlib import import_module

import pytest

RELEASED_NAMES = {
    "ascend_store": "Client Group Kind SettingsError Store StoreError UnsupportedError",
    "ascend_store.backend": "Backend Driver Item Result Server Servers Threads free_port",
    "ascend_store.backend.conformance": (
        "FAILED FULL MISSING OK Child Client Conformance DataConformance KiB MiB expect new_values"
    ),
    "ascend_store.client": "AdminError Client Prompt pb",
}


@pytest.mark.parametrize("module_name", RELEASED_NAMES)
def test_a_public_module_exports_every_released_name(module_name):
    module = import_module(module_name)
    for name in RELEASED_NAMES[module_name].split():
        assert name in module.__all__
        assert hasattr(module, name)
