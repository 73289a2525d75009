"""Makes Linux signal a child process when its parent dies, so that no child is left behind."""

import ctypes
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_EXEC_WRAPPER = f"""
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl({_PR_SET_PDEATHSIG}, signal.SIGKILL)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""


def signal_on_parent_death(signal_number: int = signal.SIGKILL) -> None:
    """Have the calling process get this signal when the thread that started it ends.

    No signal comes if the parent has died already, so check `os.getppid()` afterwards.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)


def killed_with_parent(command: Sequence[str | Path]) -> list[str | Path]:
    """Return a command line that runs `command`, which is killed when the starting thread ends.

    A `preexec_fn` would be simpler, but it makes Python fork, and gRPC's fork handlers can
    deadlock the caller.
    """
    return [sys.executable, "-I", "-S", "-c", _EXEC_WRAPPER, *command]
