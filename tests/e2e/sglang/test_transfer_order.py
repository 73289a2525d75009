"""A P/D transfer must not touch blocks that a forward pass in flight is still writing.

A CPU has no streams, so an event stands in for a forward pass, and the test decides when it ends.
"""

import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from sglang.srt.disaggregation.base.conn import KVPoll

from ascend_store.engines.sglang.disagg import backend
from tests.support.nodes import eventually
from tests.support.sglang.transfer_ranks import LONG_S, SOURCE, TARGET, Rank, Site, whole_cache


class ForwardPass:
    """The event recorded after a forward pass. Its writes happen only once the event is awaited."""

    def __init__(self, write):
        self._write, self._lock = write, threading.Lock()

    def record(self, stream):
        assert stream == "forward stream"

    def synchronize(self):
        with self._lock:
            self._write()
            self._write = lambda: None


def manager(rank, forward_pass=None):
    """Return a rank's manager, without the constructor that needs a real scheduler."""
    made = object.__new__(backend.Manager)
    made.context, made.room_server_address = rank.context, ("127.0.0.1", rank.site.port)
    made.kv_args, made._is_registering = SimpleNamespace(state_types=[]), True
    made.weights = SimpleNamespace(has_old_kv=False)
    made.decode_epoch = 0
    made._scheduler = SimpleNamespace(
        device="cuda",
        forward_stream="forward stream",
        device_module=SimpleNamespace(Event=lambda blocking: forward_pass),
    )
    return made


@pytest.mark.parametrize("late_side", ["prefill", "decode"])
def test_a_copy_waits_for_the_forward_pass_in_flight(node, monkeypatch, late_side):
    expected = whole_cache()
    source, target = ([np.zeros_like(each) for each in expected] for _ in range(2))

    def compute_prefix():
        for ours, right in zip(source, expected, strict=True):
            ours[...] = right

    def finish_earlier_request():
        for buffer in target:
            buffer[...] = 0

    schedule = SimpleNamespace(launches_before_result=late_side == "decode")
    monkeypatch.setattr(backend, "get_schedule", lambda: schedule)
    on_prefill, on_decode = ForwardPass(compute_prefix), ForwardPass(finish_earlier_request)
    with ExitStack() as stack:
        site = Site(stack, node)
        address = f"127.0.0.1:{site.port}"
        sender = backend.Sender(manager(Rank(site, source)), address, 1)
        receiver = backend.Receiver(manager(Rank(site, target), on_decode), address, 1)
        stack.callback(sender.clear)
        stack.callback(receiver.clear)
        receiver.send_metadata(TARGET, 2, [])
        eventually(lambda: sender.poll() == KVPoll.WaitingForInput, LONG_S)
        sender.init(len(SOURCE), 1)
        if late_side == "prefill":
            sender._next_send_wait_event = on_prefill
        else:
            on_prefill.synchronize()
        sender.send(SOURCE)
        sender.send([], [])
        eventually(lambda: sender.poll() == receiver.poll() == KVPoll.Success, LONG_S)
    if late_side == "decode":
        on_decode.synchronize()
    for ours, right in zip(target, expected, strict=True):
        assert np.array_equal(ours[TARGET], right[SOURCE])
