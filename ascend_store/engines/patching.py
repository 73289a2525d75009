"""The one way in which an integration changes its engine, where the engine offers no hook.

Each integration lists its changes in one table of `Patch` records, and applies them through a
`Patcher`. The patcher refuses a symbol that is not in the table, and refuses to wrap a method
twice, so no behaviour can depend on the order of wrappers. `needs_of` turns the same table into
the start-up check of `installed.py`.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ascend_store.engines.installed import Needs

Call = Callable[..., Any]
"""A method of the engine, or a wrapper of one."""


@dataclass(frozen=True)
class Patch:
    """One method of an engine that an integration wraps, or one attribute that it writes."""

    owner: str
    """Where the engine defines it, as `module:Class` or `module`."""
    name: str
    why: str
    if_missing: str
    """What would go wrong if the engine no longer called this method or read this attribute."""
    signature: str = "(...)"
    """The parameters that the wrapper relies on (see `installed.Needs`). Attributes have none."""

    @property
    def symbol(self) -> str:
        """The name that identifies this patch to a `Patcher`, such as `EngineCore.sleep`."""
        return f"{self.owner.replace(':', '.').rpartition('.')[2]}.{self.name}"


def needs_of(patches: Iterable[Patch]) -> Needs:
    """Return what the installed engine must have for these patches to apply."""
    return tuple((patch.owner, patch.name + patch.signature) for patch in patches)


class Patcher:
    """Applies the patches of one table, and remembers which methods it has wrapped."""

    def __init__(self, table: Iterable[Patch]) -> None:
        self._table = {patch.symbol: patch for patch in table}
        self._wrapped: dict[tuple[int, str], object] = {}
        """Each wrapped target, by its `id` and the method's name.

        Holding a reference to the target keeps its `id` from being reused.
        """

    def wrap(self, target: object, symbol: str, around: Call) -> None:
        """Wrap the method `symbol` of `target`, so that each call to it runs
        `around(original_method, ...)` instead.

        Only this one object or module changes. Other instances of its class do not.
        """
        name = self._claim(target, symbol)
        method = getattr(target, name)
        setattr(target, name, functools.wraps(method)(functools.partial(around, method)))

    def unwrap(self, target: object, symbol: str) -> None:
        """Undo a `wrap`, after which the method may be wrapped again."""
        name = self._name_of(symbol)
        del self._wrapped[id(target), name]
        setattr(target, name, getattr(target, name).__wrapped__)

    def wrap_class(self, target: type, symbol: str, around: Call) -> None:
        """Wrap the method `symbol` for every instance of the class `target`, so that each call to
        it runs `around(original_method, instance, ...)` instead.

        Use this only where the instances cannot be reached, and `wrap` otherwise.
        """
        name = self._claim(target, symbol)
        method = getattr(target, name)

        @functools.wraps(method)
        def wrapper(*args: object, **kwargs: object) -> object:
            return around(method, *args, **kwargs)

        setattr(target, name, wrapper)

    def assign(self, target: object, symbol: str, value: object) -> None:
        """Overwrite an attribute. This raises if it is absent, where `setattr` would create it."""
        name = self._name_of(symbol)
        if not hasattr(target, name):
            raise AttributeError(f"the engine has no {symbol}")
        setattr(target, name, value)

    def _name_of(self, symbol: str) -> str:
        if symbol not in self._table:
            raise LookupError(f"{symbol} is not in the integration's table of patches")
        return self._table[symbol].name

    def _claim(self, target: object, symbol: str) -> str:
        """Record that `symbol` is wrapped on `target`, and return the method's name."""
        name = self._name_of(symbol)
        if (id(target), name) in self._wrapped:
            raise RuntimeError(f"{symbol} is wrapped already: extend its existing wrapper")
        self._wrapped[id(target), name] = target
        return name


def caller(kind: type, variable: str = "self") -> Any:
    """Walk up the call stack, and return the nearest local `variable` that is of type `kind`.

    Return None if no frame has one. This depends on the names of the engine's local variables, so
    use it only where the engine offers no other way to the object, and say so at the call.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if variable in frame.f_code.co_varnames:
            found = frame.f_locals.get(variable)
            if isinstance(found, kind):
                return found
        frame = frame.f_back
    return None
