import threading
from types import SimpleNamespace

from ascend_store.core.pinning import PIN_BYTES
from ascend_store.pool.pins import Pins
from tests.nodes import eventually


def test_only_touched_memory_is_pinned_in_pieces_that_end_where_transfers_are_cut():
    first, pinned, ready, asked = 5 * PIN_BYTES - 4096, {}, [PIN_BYTES], threading.Semaphore(0)

    def ready_bytes():
        asked.release()
        return ready[0]

    device = SimpleNamespace(pin=lambda at, size: pinned.setdefault(at, size), unpin=pinned.pop)
    pins = Pins(SimpleNamespace(address=first, size_bytes=2 * PIN_BYTES), device, ready_bytes)
    assert all(asked.acquire(timeout=20) for _ in range(3))
    assert pinned == {first: 4096} and not pins.is_complete
    ready[0] = 2 * PIN_BYTES
    eventually(lambda: pins.is_complete)
    assert pinned == {first: 4096, 5 * PIN_BYTES: PIN_BYTES, 6 * PIN_BYTES: PIN_BYTES - 4096}
    pins.close()
    assert not pinned
