"""Detects the generation of this process's Ascend NPU, on which the transfer libraries depend."""

import ctypes
from enum import Enum


class NpuSeries(Enum):
    """A generation of Ascend NPUs. Each value is the common prefix of its chips' names."""

    A2 = "Ascend910B"
    A3 = "Ascend910_93"


def npu_series() -> NpuSeries | None:
    """Return this process's NPU series, or None for another chip or without CANN.

    Call this only in an engine's rank.
    """
    try:
        get_soc_name = ctypes.CDLL("libascendcl.so").aclrtGetSocName
    except (OSError, AttributeError):
        return None
    get_soc_name.restype = ctypes.c_char_p
    name = (get_soc_name() or b"").decode()
    return next((series for series in NpuSeries if name.startswith(series.value)), None)
