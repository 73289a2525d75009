"""Checks the names in a request, and suggests known names for one that is mistyped."""

import difflib
from collections.abc import Collection

from ascend_store.admin.messages import RpcError
from ascend_store.rules.model import MODEL_CUTOFF
from ascend_store.rules.store import RuleStore

_MAX_SHOWN = 5


def unknown(kind: str, name: str, known: Collection[str]) -> RpcError:
    """Return the error for an unknown name, with the known names that are closest to it."""
    if near := difflib.get_close_matches(name[:300], known):
        hint = f"did you mean {' or '.join(map(repr, near))}?"
    elif known:
        some = ", ".join(map(repr, sorted(known)[:_MAX_SHOWN]))
        hint = f"there are only {some}" + (", ..." if len(known) > _MAX_SHOWN else "")
    else:
        hint = "no engine has named any yet"
    return RpcError("NOT_FOUND", f"there is no {kind} {name[:300]!r}; {hint}")


def one_namespace(rules: RuleStore, start: str) -> str:
    """Return the one namespace id with this prefix, among those of engines and of rules."""
    ruled = (rule.name.partition("/") for rule in rules)
    known = {name for kind, _, name in ruled if kind in ("invalidation", "max_age") and name}
    known = {name for name in known if not name.startswith(MODEL_CUTOFF)} | rules.namespaces.keys()
    found = sorted(namespace for namespace in known if namespace.startswith(start))
    if not found:
        raise unknown("namespace", start, known)
    if len(found) > 1 and found[0] != start:
        some = ", ".join(found[:_MAX_SHOWN])
        raise RpcError("INVALID_ARGUMENT", f"several namespaces start with {start!r}: {some}")
    return found[0]


def check_tenant(rules: RuleStore, tenant: str) -> None:
    known = {rule.name.removeprefix("quota/") for rule in rules if rule.name.startswith("quota/")}
    known.update(profile.tenant for profile in rules.namespaces.values())
    if tenant not in known:
        raise unknown("tenant", tenant, known)


def models(rules: RuleStore) -> set[str]:
    return {model for profile in rules.namespaces.values() for model in profile.models}
