"""The stand-in's compiled half, device.cpp. Loading it registers the device with torch."""

import ctypes
import sys
from ctypes import c_bool, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

import torch  # noqa: F401  (the library links to torch's)

QueueCopy = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_int)

# Once it is loaded, others find it by its bare name, as they would CANN's.
library = ctypes.CDLL(str(Path(sys.prefix, "lib", "libascendcl.so")))
for _name, (_result, *_arguments) in {
    "allocated_bytes": [c_size_t],
    "side_operator_count": [c_size_t],
    "set_copy_queue": [None, QueueCopy],
    "set_on_side_stream": [None, c_bool],
    "add_write": [None, c_uint64, c_uint64],
    "latest_write": [c_uint64, c_uint64, c_uint64],
    "latest_awaited_write": [c_uint64],
    "is_device_memory": [c_bool, c_void_p, c_size_t],
}.items():
    getattr(library, _name).restype, getattr(library, _name).argtypes = _result, _arguments
