"""Checks the names in a request, and suggests known names for one that is mistyped."""

import difflib
from collections.abc import Collection

from ascend_store.admin.messages import RpcError
from ascend_store.rules.model import MODEL_CUTOFF
from ascend_store.rules.store import RuleStore

_MAX_SHOWN = 5


def unknown(kind: str, name: str, known: Collection[str]) -> RpcError:
    """Return the error for an unknown name, with the known names that are closest to it."""
    if closest := difflib.get_close_matches(name[:300], known):
        hint = f"did you mean {' or '.join(map(repr, closest))}?"
    elif known:
        shown = ", ".join(map(repr, sorted(known)[:_MAX_SHOWN]))
        hint = f"there are only {shown}" + (", ..." if len(known) > _MAX_SHOWN else "")
    else:
        hint = "no engine has named any yet"
    return RpcError("NOT_FOUND", f"there is no {kind} {name[:300]!r}; {hint}")


def one_namespace(rules: RuleStore, prefix: str) -> str:
    """Return the id of the only known namespace that starts with `prefix`, or raise `RpcError`.

    A namespace is known if an engine has used it or a rule names it.
    """
    rule_names = (rule.name.partition("/") for rule in rules)
    known = {name for kind, _, name in rule_names if kind in ("invalidation", "max_age") and name}
    known = {name for name in known if not name.startswith(MODEL_CUTOFF)} | rules.namespaces.keys()
    found = sorted(namespace for namespace in known if namespace.startswith(prefix))
    if not found:
        raise unknown("namespace", prefix, known)
    if len(found) > 1 and found[0] != prefix:
        shown = ", ".join(found[:_MAX_SHOWN])
        raise RpcError("INVALID_ARGUMENT", f"several namespaces start with {prefix!r}: {shown}")
    return found[0]


def check_tenant(rules: RuleStore, tenant: str) -> None:
    """Raise `RpcError` unless an engine or a quota has named this tenant."""
    known = {rule.name.removeprefix("quota/") for rule in rules if rule.name.startswith("quota/")}
    known.update(info.tenant for info in rules.namespaces.values())
    if tenant not in known:
        raise unknown("tenant", tenant, known)


def models(rules: RuleStore) -> set[str]:
    """Return the names of all models that have a known namespace."""
    return {model for info in rules.namespaces.values() for model in info.models}
