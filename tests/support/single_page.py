"""Helpers that save and load five bytes of one page through a transfer client."""

import ctypes

from ascend_store.core.reasons import PoolError
from tests.support.fakes.memory_tier import chain, run

(KEY,) = chain("a", 1)


def put(memory, key=KEY, data=b"hello"):
    with memory.write(run([key]), [0]) as lease:
        ctypes.memmove(int(lease.addresses[0, 0]), data, len(data))
        lease.commit()


def get(memory, key=KEY):
    with memory.read(run([key]), [0]) as lease:
        return ctypes.string_at(int(lease.addresses[0, 0]), 5)


def failure(call, *args):
    try:
        call(*args)
    except PoolError as error:
        return error.reason
    return None
