"""Test the node's shared memory region, with and without huge pages."""

import ctypes
import os
from contextlib import closing

import pytest

from ascend_store.ipc.shared_memory import HUGE_PAGE_BYTES, SharedMapping
from ascend_store.node.memory.region import MemoryRegion
from tests.support.nodes import eventually


@pytest.mark.parametrize("size_bytes", [1 << 20, 64 << 20, (37 << 20) + 4096])
@pytest.mark.parametrize("has_huge_pages", [True, False])
def test_ready_memory_is_resident_and_cannot_be_resized(size_bytes, has_huge_pages, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    if not has_huge_pages:
        monkeypatch.setattr(SharedMapping, "make_huge", lambda *_: None)
    memory = MemoryRegion(size_bytes, lambda: None)
    memory.want(size_bytes)
    eventually(lambda: memory.ready_bytes == size_bytes)
    assert os.fstat(memory.descriptor).st_blocks * 512 >= size_bytes
    with pytest.raises(PermissionError):
        os.ftruncate(memory.descriptor, 0)
    with closing(SharedMapping(memory.descriptor)) as mapping:
        assert mapping.address % HUGE_PAGE_BYTES == 0
        assert ctypes.string_at(mapping.address, size_bytes).count(0) == size_bytes
    os.close(memory.descriptor)
