"""Checks whether the installed engine has the internals that its integration relies on."""

import dis
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable
from inspect import Parameter

from ascend_store.core.errors import UnsupportedError

Needs = Iterable[tuple[str, str]]
"""What an integration requires of its engine, as (location, names) pairs.

The location is `module` or `module:Class`, and the names are separated by spaces. A function's name
may be followed by the parameters that the integration relies on, without `self`:

    sleep(level)         `level` comes first, and any other parameter has a default
    sleep(level, ...)    `level` comes first, and any parameters may follow
    reset(force=)        there is a parameter `force`, and any other has a default
"""

_NEED = re.compile(r"(\w+)(\(.*?\))?")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def missing(needs: Needs, package: str = "") -> list[str]:
    """Return the full name of each required symbol that is absent or has another signature.

    `package` is a prefix for every module name in `needs`.
    """
    return [
        f"{path.replace(':', '.')}.{name}{signature}"
        for path, names in needs
        for name, signature in _NEED.findall(names)
        if not _has(package + path, name, signature)
    ]


def unfit_overrides(subclass: type, base: type) -> list[str]:
    """Return the methods of the engine's `base` class that `subclass` fails to implement.

    Such a method is either still abstract, or overridden with an incompatible signature.
    """
    unfit = sorted(getattr(subclass, "__abstractmethods__", ()))
    for name, declared in inspect.getmembers(base, inspect.isroutine):
        override = getattr(subclass, name)
        if hasattr(object, name) or not inspect.isroutine(override):
            continue
        parameters = [p for p in _parameters(declared) if p.kind not in _VARIADIC]
        positional = [p.name for p in parameters if p.kind is not Parameter.KEYWORD_ONLY]
        keywords = {p.name: None for p in parameters if p.kind is Parameter.KEYWORD_ONLY}
        try:
            inspect.Signature(_parameters(override)).bind(*positional, **keywords)
        except TypeError:
            unfit.append(f"{name}({', '.join(p.name for p in parameters)})")
    return [f"{base.__name__}.{name}" for name in unfit]


def refuse_if_lacking(lacks: list[str], user: str, engine: str, advice: str) -> None:
    """Raise `UnsupportedError` if `lacks` is not empty.

    `lacks` lists the symbols that the component named `user` needs and `engine` does not have.
    """
    if lacks:
        raise UnsupportedError(
            f"{user} cannot work with {engine}, which lacks {', '.join(lacks)}. {advice}"
        )


def _has(path: str, name: str, signature: str) -> bool:
    """Return whether the module or class at `path` exists and has the attribute `name`. If
    `signature` is not empty, the attribute must also be a function that accepts those parameters
    (see `Needs`).
    """
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    if signature:
        return _fits(owner, name, re.findall(r"[\w.]+=?", signature))
    return hasattr(owner, name) or (inspect.isclass(owner) and _instances_have(owner, name))


def _instances_have(owner: type, name: str) -> bool:
    """Return whether the class or one of its bases declares this field, or sets it in a method."""
    if name in getattr(owner, "__dataclass_fields__", ()):
        return True
    members = (member for base in owner.__mro__ for member in vars(base).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    codes = (function.__code__ for function in functions if inspect.isfunction(function))
    return any(
        (step.opname, step.argval) == ("STORE_ATTR", name)
        for code in codes
        if name in code.co_names
        for step in dis.get_instructions(code)
    )


def _fits(owner: object, name: str, expected: list[str]) -> bool:
    """Return whether `owner`'s function `name` accepts the `expected` parameters (see `Needs`)."""
    if not callable(function := getattr(owner, name, None)):
        return False
    parameters = _parameters(function)
    if inspect.isclass(owner) and parameters and all(p.kind in _VARIADIC for p in parameters):
        # An override that takes only *args and **kwargs has the signature of the base's method.
        bases = [base for base in owner.__mro__[1:] if name in vars(base)]
        return not bases or _fits(bases[0], name, expected)
    leading = [each for each in expected if each.isidentifier()]
    keywords = {each.removesuffix("=") for each in expected if each.endswith("=")}
    first, others = parameters[: len(leading)], parameters[len(leading) :]
    required = {p.name for p in others if p.default is p.empty and p.kind not in _VARIADIC}
    return (
        [p.name for p in first if p.kind is not Parameter.KEYWORD_ONLY] == leading
        and keywords <= {p.name for p in others}
        and ("..." in expected or required <= keywords)
    )


def _parameters(function: Callable[..., object]) -> list[Parameter]:
    return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
