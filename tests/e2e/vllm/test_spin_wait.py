"""Test that a reader of vLLM's real message queue sleeps while steps only wait for loads."""

import pytest
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from ascend_store.engines.vllm.hooks import spin_wait


def test_a_reader_sleeps_only_from_the_second_idle_step_on(monkeypatch):
    writer = MessageQueue(n_reader=1, n_local_reader=1)
    reader, sleeps = MessageQueue.create_from_handle(writer.export_handle(), 0), []
    monkeypatch.setattr(spin_wait.time, "sleep", sleeps.append)
    has_slept = []
    for is_idle in (True, True, True, False):
        spin_wait.on_step(is_idle)
        writer.enqueue("a step")
        assert reader.dequeue(timeout=10) == "a step"
        sleeps.clear()
        with pytest.raises(TimeoutError):
            reader.dequeue(timeout=0.05)
        has_slept.append(bool(sleeps))
    assert has_slept == [False, True, True, False]
