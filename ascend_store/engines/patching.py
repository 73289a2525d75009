"""Reaching the objects of an engine's that an adapter is not given. No class is ever changed."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Call = Callable[..., Any]


def wrap(owner: object, name: str, around: Call) -> None:
    """On this one object, call `around(method, ...)` in the method's place."""
    method = getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(functools.partial(around, method)))


def caller(kind: type, variable: str = "self") -> Any:
    """The nearest object of that kind, and by that name, among the callers. None if none is."""
    frame = inspect.currentframe()
    while frame is not None:
        if variable in frame.f_code.co_varnames and isinstance(
            found := frame.f_locals.get(variable), kind
        ):
            return found
        frame = frame.f_back
    return None
