"""`ascend-store doctor`. The device is checked in a child, since a driver may hang or crash."""

import importlib.metadata
import importlib.util
import platform
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ascend_store.core.errors import SettingsError, StoreError
from ascend_store.pool import control
from ascend_store.settings import parse_size

_PACKAGES = ("ascend-store", "torch", "torch-npu", "triton", "vllm", "vllm-ascend")
_CHECK = ("-m", "ascend_store.cli.device_check")
_TIMEOUT_S = 55
_LEAST_BYTES = 4 << 20


def show(label: str, text: str) -> None:
    print(f"{label:<16}{text}", flush=True)


def show_versions() -> None:
    found = [
        f"Python {platform.python_version()} on Linux {platform.release()} ({platform.machine()})"
    ]
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    show("Versions", ", ".join(found))


def check_device(size: str) -> None:
    try:
        size_bytes = parse_size(size)
    except ValueError as error:
        raise SettingsError(f"--size is {size!r}: {error}") from None
    if size_bytes < _LEAST_BYTES:
        raise SettingsError(f"--size is {size!r}: one page takes 4MiB")
    if not importlib.util.find_spec("torch"):
        raise StoreError("the check needs torch: run it in the engine's environment")
    with tempfile.TemporaryDirectory(prefix="ascend-store-doctor-") as folder:
        command = [sys.executable, *_CHECK, folder, str(size_bytes)]
        try:
            code = subprocess.run(command, timeout=_TIMEOUT_S, check=False).returncode
        except subprocess.TimeoutExpired:
            raise StoreError(
                f"the check had not ended after {_TIMEOUT_S} s: it hung after the last line above, "
                "or --size is too large for this host"
            ) from None
        finally:
            with suppress(control.NoNodeError):
                control.stop(Path(folder))
    if code < 0:
        raise StoreError(f"the check crashed after the last line above: {signal.strsignal(-code)}")
    if code:
        raise StoreError("the check of the device failed, for the reason above")
