"""Stand-ins for the features of Python 3.11 that 3.10 lacks. Import them from here."""

import sys
from collections.abc import AsyncIterator
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from typing import TypeVar

if sys.version_info >= (3, 11):
    from enum import StrEnum
    from typing import Self

    import tomllib
else:
    import tomli as tomllib
    from backports.strenum import StrEnum
    from typing_extensions import Self

__all__ = ["Self", "StrEnum", "module_command", "result_within", "timeout", "tomllib"]

T = TypeVar("T")

_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def module_command(module: str) -> list[str]:
    """Return a command like `python -m`, without the working directory on the module path."""
    options = ["-P", "-m"] if sys.version_info >= (3, 11) else ["-c", _RUN_MODULE]
    return [sys.executable, *options, module]


def result_within(future: Future[T], timeout_s: float) -> T:
    """Return the future's result, or raise the built-in `TimeoutError`, also on Python 3.10."""
    if not wait([future], timeout_s).done:
        raise TimeoutError
    return future.result()


@asynccontextmanager
async def timeout(timeout_s: float) -> AsyncIterator[None]:
    """Limit the time of an `async with` block. Raise the built-in `TimeoutError`, also on 3.10."""
    import asyncio  # It is slow to import, and only the admin process needs it.

    if sys.version_info >= (3, 11):
        from asyncio import timeout as limit
    else:
        from async_timeout import timeout as limit
    try:
        async with limit(timeout_s):
            yield
    except asyncio.TimeoutError:
        raise TimeoutError from None
