import ctypes
import mmap
import threading
from types import SimpleNamespace

import numpy as np

from ascend_store.pool_client.direct.staging import StagingBuffer
from ascend_store.pool_client.host_registration import HostRegistration
from ascend_store.protocol.host_memory import REGISTER_BYTES
from tests.support.nodes import eventually


def test_only_touched_memory_is_registered_in_pieces_that_end_where_transfers_are_split():
    memory = np.zeros(5 * REGISTER_BYTES, np.uint8)
    edge = (memory.ctypes.data // REGISTER_BYTES + 2) * REGISTER_BYTES
    first, pinned, ready, asked = edge - 4096, {}, [REGISTER_BYTES], threading.Semaphore(0)

    def ready_bytes():
        asked.release()
        return ready[0]

    device = SimpleNamespace(
        register_host=lambda at, size: pinned.setdefault(at, size), unregister_host=pinned.pop
    )
    pins = HostRegistration(
        SimpleNamespace(address=first, size_bytes=2 * REGISTER_BYTES), device, ready_bytes
    )
    assert all(asked.acquire(timeout=20) for _ in range(3))
    assert pinned == {first: 4096} and not pins.is_complete
    ready[0] = 2 * REGISTER_BYTES
    eventually(lambda: pins.is_complete)
    assert pinned == {
        first: 4096,
        edge: REGISTER_BYTES,
        edge + REGISTER_BYTES: REGISTER_BYTES - 4096,
    }
    pins.close()
    assert not pinned


def test_staging_is_registered_in_pieces_that_were_touched_first():
    staging, pinned, touched = StagingBuffer(2 * REGISTER_BYTES, 4096), {}, []

    def register_host(at, size):
        pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        code = ctypes.CDLL(None).mincore(ctypes.c_void_p(at), ctypes.c_size_t(size), pages)
        touched.append(code == 0 and all(page & 1 for page in pages.raw))
        return pinned.setdefault(at, size)

    staging.register_host(SimpleNamespace(register_host=register_host, unregister_host=pinned.pop))
    eventually(lambda: sum(pinned.copy().values()) == staging.region[1])
    assert all(touched) and all(
        at % REGISTER_BYTES + n <= REGISTER_BYTES for at, n in pinned.items()
    )
    staging.close(may_be_written=False)
    assert not pinned
