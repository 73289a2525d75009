"""usage: python -m tests.support.backends.tamper URL SIZE FLIPPED SWAPPED SWAPPED TRUNCATED"""

import os
import sys

import numpy as np

from ascend_store.backend import Item, Result
from ascend_store.backend.driver import open_driver

if __name__ == "__main__":
    url, size, *keys = sys.argv[1:]
    backend, values = open_driver(url).connect(10), np.zeros((4, int(size)), np.uint8)
    backend.register(values.ctypes.data, values.nbytes)
    items = [Item(key, v.ctypes.data, len(v)) for key, v in zip(keys, values, strict=True)]
    assert backend.get_into(items) == backend.remove(keys) == [Result.OK] * 4
    values[0, 5000] ^= 1
    values[[1, 2]] = values[[2, 1]]
    items[3] = items[3]._replace(size_bytes=5000)
    assert backend.put(items) == [Result.OK] * 4
    os._exit(0)
