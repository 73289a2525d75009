"""The commands that change what the pool does."""

from typing import Annotated

import typer

from ascend_store.cli.commands.inspect import ask
from ascend_store.cli.options import (
    AnyNode,
    Exit,
    OneNode,
    PromptOptions,
    TargetOptions,
    command,
    duration,
    option,
    parsed,
)
from ascend_store.compat import StrEnum
from ascend_store.core.errors import SettingsError
from ascend_store.settings import parse_size

app = typer.Typer()


class SwitchPosition(StrEnum):
    ON = "on"
    SAVE_ONLY = "save-only"
    OFF = "off"
    UNSPECIFIED = "clear"


@command(app)
def pin(
    target: TargetOptions,
    prompt: PromptOptions,
    ttl: Annotated[str, option("TIME", "For how long.")] = "24h",
) -> None:
    """Keep a prompt's pages in memory."""
    ask(target, "outcome", "Pin", prompt, ttl=duration("--ttl", ttl))


@command(app)
def unpin(
    target: TargetOptions,
    prompt: PromptOptions,
    pin_id: Annotated[str, typer.Argument(metavar="[PIN]", help="Its id, as `rules` lists.")] = "",
) -> None:
    """End a pin early, by its id or its prompt."""
    if bool(pin_id) == bool(prompt.forms):
        raise SettingsError("give either a pin's id or its prompt")
    ask(target, "outcome", "Unpin", None if pin_id else prompt, id=pin_id)


@command(app)
def prefetch(target: TargetOptions, prompt: PromptOptions, node: AnyNode = "") -> None:
    """Bring a prompt's pages into memory."""
    answer = ask(target, "locations", "Prefetch", prompt, node=node)
    if any(each["trouble"] not in ("", "switched_off") for each in answer["locations"]):
        raise typer.Exit(Exit.FAILED)


@command(app)
def evict(target: TargetOptions, prompt: PromptOptions, node: AnyNode = "") -> None:
    """Free the memory of a prompt, a namespace or a tenant."""
    if prompt.forms:
        ask(target, "evictions", "Evict", prompt, node=node)
    elif prompt.model or bool(prompt.namespace) == bool(prompt.tenant):
        raise SettingsError("give a prompt, or --namespace alone, or --tenant alone")
    else:
        ask(
            target,
            "evictions",
            "Evict",
            node=node,
            namespace=prompt.namespace,
            tenant=prompt.tenant,
        )


@command(app)
def invalidate(
    target: TargetOptions,
    namespace: Annotated[str, option("ID", "A namespace's id, or its start.")] = "",
    model: Annotated[str, option("NAME", "Every namespace of this served name.")] = "",
    forget_absent: Annotated[
        bool,
        typer.Option("--forget-absent", help="Take nodes that do not confirm as gone for good."),
    ] = False,
) -> None:
    """Make a namespace's pages unreachable, for good.

    It succeeds only once every node that may hold such pages has confirmed.
    """
    from ascend_store.cli.render import output

    if bool(namespace) == bool(model):
        raise SettingsError("give either --namespace or --model")
    fields = {"namespace": namespace, "model": model, "forget_absent": forget_absent}
    try:
        answer = ask(target, "outcome", "Invalidate", None, **fields)
    except typer.Exit as ending:
        if ending.exit_code == Exit.UNREACHED:
            output.warn(
                "such nodes may still serve the earlier pages. Invalidate again when they are "
                "back, or with --forget-absent if they are gone for good"
            )
        raise
    for node in answer["forgotten"]:
        output.warn(f"node {node} did not confirm, and is taken as gone for good")


@command(app)
def quota(
    target: TargetOptions,
    tenant: Annotated[str, typer.Argument(metavar="TENANT")],
    most: Annotated[str | None, option("SIZE", "Its most memory on each node.", "--max")] = None,
    reserved: Annotated[str | None, option("SIZE", "What no other tenant takes from it.")] = None,
    max_pinned: Annotated[str | None, option("SIZE", "By default half of what it may use.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove its quota.")] = False,
) -> None:
    """Bound a tenant's memory and pins, and reserve its share.

    This replaces the tenant's whole quota.
    """
    sizes = {
        f"{name.replace('-', '_')}_bytes": 0
        if size == "0"
        else parsed(parse_size, f"--{name}", size)
        for name, size in (("max", most), ("reserved", reserved), ("max-pinned", max_pinned))
        if size is not None
    }
    if clear == bool(sizes):
        raise SettingsError("give any of --max, --reserved and --max-pinned, or else --clear")
    if any(sizes.values()):
        from ascend_store.cli import remote
        from ascend_store.cli.render import output

        known = remote.Remote(target).collect("ListNamespaces", "namespaces")["namespaces"]
        if (tenants := sorted({each["tenant"] for each in known})) and tenant not in tenants:
            output.warn(f"no engine has named {tenant!r} yet, only {', '.join(tenants[:10])}")
    ask(target, "outcome", "SetQuota", quota={"tenant": tenant, **sizes})


@command(app)
def max_age(
    target: TargetOptions,
    age: Annotated[str, typer.Argument(metavar="TIME", help="Such as 12h, or clear.")],
    namespace: Annotated[str, option("ID", "By default all.")] = "",
) -> None:
    """Serve no page that was saved longer ago than this."""
    limit = {} if age in ("clear", "0") else duration("the age", age)
    ask(target, "outcome", "SetMaxAge", max_age={"namespace": namespace, "age": limit})


@command(app)
def switch(
    target: TargetOptions,
    position: Annotated[SwitchPosition, typer.Argument(metavar="on|save-only|off|clear")],
    engine: Annotated[str, option("NAME", "An engine or a served model. By default all.")] = "",
) -> None:
    """Switch the pool on, to save-only or off."""
    ask(target, "outcome", "SetMode", switch={"engine": engine, "mode": f"MODE_{position.name}"})


@command(app)
def drain(
    target: TargetOptions,
    node: OneNode = "",
    timeout: Annotated[str | None, option("TIME", "By default its grace period.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="End the drain instead.")] = False,
) -> None:
    """Have a node take no more pages, and write out its own."""
    wait = duration("--timeout", timeout) if timeout else None
    view = "resumed" if resume else "drain"
    answer = ask(target, view, "Drain", node=node, resume=resume, timeout=wait)
    if not (resume or answer["drained"]):
        raise typer.Exit(Exit.FAILED)
