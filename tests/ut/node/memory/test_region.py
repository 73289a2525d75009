"""Test how the node faults in its shared memory."""

import ctypes
import os
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from ascend_store.ipc.shared_memory import HUGE_PAGE_BYTES, SharedMapping
from ascend_store.node.memory import region
from ascend_store.node.memory.memory_tier import MemoryTier
from ascend_store.node.memory.region import STRIPE_BYTES, MemoryRegion
from ascend_store.utils import host_memory
from ascend_store.utils.allocator import Allocator
from ascend_store.utils.numa import cpus_by_numa_node
from tests.support.fakes import memory_tier
from tests.support.nodes import eventually


@pytest.fixture
def new_region():
    """Yield a function that creates regions, whose descriptors are closed after the test."""
    with ExitStack() as stack:

        def create(size_bytes, on_progress=lambda: None):
            memory = MemoryRegion(size_bytes, on_progress)
            stack.callback(os.close, memory.descriptor)
            return memory

        yield create


@pytest.mark.parametrize("size_bytes", [1 << 20, 64 << 20, (37 << 20) + 4096])
@pytest.mark.parametrize("has_huge_pages", [True, False])
def test_ready_memory_is_resident_and_cannot_be_resized(
    size_bytes, has_huge_pages, monkeypatch, new_region
):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    if not has_huge_pages:
        monkeypatch.setattr(SharedMapping, "make_huge", lambda *_: None)
    memory = new_region(size_bytes)
    memory.want(size_bytes)
    eventually(lambda: memory.ready_bytes == size_bytes)
    assert os.fstat(memory.descriptor).st_blocks * 512 >= size_bytes
    with pytest.raises(PermissionError):
        os.ftruncate(memory.descriptor, 0)
    with closing(SharedMapping(memory.descriptor)) as mapping:
        assert mapping.address % HUGE_PAGE_BYTES == 0
        assert ctypes.string_at(mapping.address, size_bytes).count(0) == size_bytes


def test_stripes_are_touched_in_parallel_and_by_the_numa_nodes_in_turn(monkeypatch, new_region):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    monkeypatch.setattr(region, "cpus_by_numa_node", lambda: [{first}, {second}])
    both_are_touching, cpus_of = threading.Barrier(2, timeout=20), {}

    def fill(_, start, size_bytes):
        both_are_touching.wait()
        cpus_of[start // STRIPE_BYTES] = os.sched_getaffinity(0)

    monkeypatch.setattr(MemoryRegion, "_fill", fill)
    memory = new_region(4 * STRIPE_BYTES)
    memory.want(memory.size_bytes)
    eventually(lambda: memory.ready_bytes == memory.size_bytes)
    assert cpus_of == {0: {first}, 1: {second}, 2: {first}, 3: {second}}
    assert len(os.sched_getaffinity(0)) > 1  # The node's own thread is not bound.


def test_memory_is_ready_only_up_to_the_first_untouched_stripe(monkeypatch, new_region):
    monkeypatch.setattr(region, "cpus_by_numa_node", lambda: [os.sched_getaffinity(0)] * 2)
    may_finish, progress = threading.Event(), []
    monkeypatch.setattr(
        MemoryRegion, "_fill", lambda _, start, size: start != STRIPE_BYTES or may_finish.wait(20)
    )
    memory = new_region(4 * STRIPE_BYTES, lambda: progress.append(None))
    memory.want(3 * STRIPE_BYTES)
    eventually(lambda: len(progress) == 2)
    assert memory.ready_bytes == STRIPE_BYTES
    may_finish.set()
    eventually(lambda: memory.ready_bytes == 3 * STRIPE_BYTES)
    memory.want(memory.size_bytes)  # This lets the threads end.
    eventually(lambda: memory.ready_bytes == memory.size_bytes)


def test_memory_is_touched_only_as_the_host_frees_it(monkeypatch, new_region, caplog):
    touched, host = [], SimpleNamespace(free_bytes=3 << 30)

    def free_memory():
        return host.free_bytes - memory._affordable_bytes

    monkeypatch.setattr(host_memory, "free_memory", free_memory)
    monkeypatch.setattr(MemoryRegion, "_fill", lambda _, start, size: touched.append(start))
    memory = new_region(8 << 30)
    memory.want(memory.size_bytes)
    eventually(lambda: memory.ready_bytes == memory.usable_bytes == 1 << 30)
    assert max(touched) < 1 << 30
    assert caplog.text.count("the node uses 1 GiB of its 8 GiB") == 1

    host.free_bytes = 16 << 30
    eventually(lambda: memory.ready_bytes == memory.usable_bytes == 8 << 30)


def test_a_node_that_is_short_of_memory_evicts_within_the_part_that_it_has():
    tier = MemoryTier(64 << 20)
    tier.store.allocator.usable_bytes = 8 << 20
    for prompt in range(20):
        memory_tier.store(tier, memory_tier.chain(prompt, 2), size=1 << 20)
    assert (tier.num_pages, tier.high_water) == (8, 8 << 20)
    assert memory_tier.find(tier, memory_tier.chain(19, 2)).prefix == b"\1\1"
    tier.check_integrity()


def test_a_usable_hole_is_taken_even_if_the_unusable_end_is_a_better_fit():
    allocator = Allocator(64 << 20)
    allocator.usable_bytes = 60 << 20
    first, _ = allocator.allocate(30 << 20), allocator.allocate(30 << 20)
    assert allocator.allocate(1 << 20) is None
    allocator.free(first, 30 << 20)
    assert allocator.allocate(1 << 20) == first


def test_memory_that_another_process_has_faulted_in_counts_as_touched(new_region):
    """Otherwise the node would count it twice, and refuse to contribute memory to the backend."""
    memory = new_region(8 << 20)
    assert memory.untouched_bytes == 8 << 20
    os.posix_fallocate(memory.descriptor, 0, 6 << 20)
    assert (memory.ready_bytes, memory.untouched_bytes) == (0, 2 << 20)
    memory.want(memory.size_bytes)
    eventually(lambda: memory.ready_bytes == memory.size_bytes)
    assert memory.untouched_bytes == 0


def test_only_numa_nodes_with_allowed_cpus_count(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 10})
    assert cpus_by_numa_node(tmp_path) == [{1, 2, 10}]
    for path in ["0/cpu0", "0/cpu1", "0/cpulist", "1/cpu2", "1/cpu10", "2/cpu3", "3/cpumap"]:
        (tmp_path / f"sys/devices/system/node/node{path}").mkdir(parents=True)
    assert cpus_by_numa_node(tmp_path) == [{1}, {2, 10}]
