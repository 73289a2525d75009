"""The names in a request. One that is mistyped is refused, with those that it may have meant."""

import difflib
from collections.abc import Collection

from ascend_store.admin.messages import RpcError
from ascend_store.rules.store import MODEL_CUTOFF, RuleStore

_MAX_SHOWN = 5


def unknown(kind: str, name: str, known: Collection[str]) -> RpcError:
    if near := difflib.get_close_matches(name[:300], known):
        hint = f"did you mean {' or '.join(map(repr, near))}?"
    elif known:
        some = ", ".join(map(repr, sorted(known)[:_MAX_SHOWN]))
        hint = f"there are only {some}" + ", ..." * (len(known) > _MAX_SHOWN)
    else:
        hint = "no engine has named any yet"
    return RpcError("NOT_FOUND", f"there is no {kind} {name[:300]!r}; {hint}")


def one_namespace(rules: RuleStore, start: str) -> str:
    """The id that starts so. A rule keeps a namespace known after its engines are forgotten."""
    ruled = (rule.name.partition("/") for rule in rules)
    known = {name for kind, _, name in ruled if kind in ("invalidation", "max_age") and name}
    known = {name for name in known if not name.startswith(MODEL_CUTOFF)} | rules.profiles.keys()
    found = sorted(namespace for namespace in known if namespace.startswith(start))
    if not found:
        raise unknown("namespace", start, known)
    if len(found) > 1 and found[0] != start:
        some = ", ".join(found[:_MAX_SHOWN])
        raise RpcError("INVALID_ARGUMENT", f"several namespaces start with {start!r}: {some}")
    return found[0]


def check_tenant(rules: RuleStore, tenant: str) -> None:
    known = {rule.name.removeprefix("quota/") for rule in rules if rule.name.startswith("quota/")}
    known.update(profile.tenant for profile in rules.profiles.values())
    if tenant not in known:
        raise unknown("tenant", tenant, known)


def models(rules: RuleStore) -> set[str]:
    return {model for profile in rules.profiles.values() for model in profile.models}
