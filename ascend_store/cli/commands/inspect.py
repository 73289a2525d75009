"""The commands that change nothing. Each imports what it needs, so that `--help` stays quick."""

import json
from typing import Annotated, Any

import typer

from ascend_store.cli.options import (
    AnyNode,
    Exit,
    Json,
    Limit,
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
from ascend_store.settings import load_settings, parse_duration

app = typer.Typer()


class TierChoice(StrEnum):
    MEMORY = "memory"
    DISK = "disk"
    BACKEND = "backend"


def ask(
    target: TargetOptions, view: str, rpc: str, prompt: PromptOptions | None = None, **fields: Any
) -> Json:
    """Make one call, and print its answer as JSON or by the function of that name in `views`."""
    from ascend_store.cli import prompts, remote
    from ascend_store.cli.render import output, views

    node = remote.Remote(target)
    answer = node.call(rpc, **fields, **{"prompt": prompts.resolve(prompt, node)} if prompt else {})
    output.finish(answer, target.as_json, getattr(views, view))
    return answer


def _list(target: TargetOptions, entries: str, limit: int, **fields: Any) -> None:
    from ascend_store.cli import remote
    from ascend_store.cli.render import output, views

    answer = remote.Remote(target).collect(f"List{entries.title()}", entries, limit, **fields)
    output.finish(answer, target.as_json, getattr(views, entries))


@command(app)
def status(
    target: TargetOptions,
    everywhere: Annotated[bool, typer.Option("--all", help="Every node of the fleet.")] = False,
    node: OneNode = "",
) -> None:
    """Show a node's tiers, engines, hits and misses."""
    from ascend_store.cli.render import output, status
    from ascend_store.pool_client import node_control

    if not (everywhere or node or target.address):
        directory = load_settings({"dir": target.folder, "config": target.config}).dir
        state = {"dir": str(directory)} | node_control.started_status(directory)
        output.finish(state, target.as_json, status.show)
        return
    from ascend_store.cli.remote import Remote

    answer = Remote(target).collect("GetStatus", "nodes", node=node)
    if not everywhere:
        for state in answer["nodes"]:
            if state["node"] == (node or answer["answered_by"]):
                output.finish(state, target.as_json, status.show)
                return
    output.finish(answer, target.as_json, status.show_fleet)


@command(app)
def top(
    target: TargetOptions,
    node: AnyNode = "",
    interval: Annotated[str, option("TIME", "Between samples.")] = "1s",
    count: Annotated[int, typer.Option(min=0, metavar="N", help="End after so many.")] = 0,
) -> None:
    """Watch hit rate, bandwidth, tiers and misses, until q."""
    from ascend_store.cli.commands.top import run

    run(target, node, max(0.1, parsed(parse_duration, "--interval", interval)), count)


@command(app)
def doctor(
    target: TargetOptions,
    device: Annotated[
        bool,
        typer.Option("--device", help="Check this host's NPU, GPU or else CPU instead."),
    ] = False,
    size: Annotated[str, option("SIZE", "How much KV that copies at a time.", "--size")] = "256MiB",
) -> None:
    """Find the pool's faults, and say how to mend each."""
    from ascend_store.cli.doctor.command import run

    if not run(target, size if device else None):
        raise typer.Exit(Exit.FAILED)


@command(app)
def explain(
    target: TargetOptions,
    prompt: PromptOptions,
    since: Annotated[
        str | None, option("TIME", "Sum up the misses of this long. 10m without a prompt.")
    ] = None,
    node: AnyNode = "",
) -> None:
    """Say why a prompt missed, or what was missed of late."""
    if prompt.forms:
        if since:
            raise SettingsError(f"give --since or {prompt.forms[0]}, not both")
        ask(target, "explanations", "Explain", prompt, node=node)
        return
    if prompt.model or prompt.namespace or prompt.tenant:
        raise SettingsError("--model, --namespace and --tenant go with a prompt, not with --since")
    from ascend_store.cli import remote
    from ascend_store.cli.render import output, views

    period = duration("--since", since or "10m")
    answer = remote.Remote(target).call("SummarizeMisses", since=period, node=node)
    output.finish(answer, target.as_json, lambda _: views.summary(answer, period["seconds"]))


@command(app)
def locate(
    target: TargetOptions,
    prompt: PromptOptions,
    node: AnyNode = "",
    farthest: Annotated[TierChoice | None, typer.Option(help="Ask no tier beyond this.")] = None,
) -> None:
    """Say how long a hit a prompt would be, and where."""
    tier = farthest and f"TIER_{farthest.name}"
    ask(target, "locations", "Locate", prompt, node=node, farthest=tier)


@command(app)
def requests(target: TargetOptions, node: AnyNode = "", limit: Limit = 20) -> None:
    """List recent requests, the newest first."""
    _list(target, "requests", limit, node=node)


@command(app)
def namespaces(
    target: TargetOptions, model: Annotated[str, option("NAME", "Only this served name's.")] = ""
) -> None:
    """List namespaces, and those that nearly match each."""
    _list(target, "namespaces", 0, model=model)


@command(app)
def pages(
    target: TargetOptions,
    namespace: Annotated[str, option("ID", "Only this namespace's.")] = "",
    tier: Annotated[
        TierChoice, typer.Option(help="A backend cannot list its pages.")
    ] = TierChoice.MEMORY,
    node: OneNode = "",
    limit: Limit = 100,
) -> None:
    """List the pages that a node holds."""
    _list(target, "pages", limit, node=node, namespace=namespace, tier=f"TIER_{tier.name}")


@command(app)
def rules(target: TargetOptions) -> None:
    """List the pins, quotas, ages, switches and invalidations."""
    _list(target, "rules", 0)


@command(app)
def events(
    target: TargetOptions,
    node: OneNode = "",
    after: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Go on after this event, not from now.")
    ] = None,
    stream: Annotated[str, option("ID", "The stream_id that it belongs to.")] = "",
    count: Annotated[int, typer.Option(min=0, metavar="N", help="End after so many.")] = 0,
) -> None:
    """Follow the pages that a node stores and removes."""
    if stream and after is None:
        raise SettingsError("--stream goes with --after")
    from ascend_store.cli import remote
    from ascend_store.cli.render import output, views

    printed = 0
    for batch in remote.Remote(target).watch(node=node, after_sequence=after, stream_id=stream):
        where = {"stream_id": batch["stream_id"]}
        if batch["gap"]:
            output.warn("events were lost here: `ascend-store pages` tells how things stand")
            if target.as_json:
                print(json.dumps(where | {"gap": True}), flush=True)
        for event in batch["events"]:
            print(json.dumps(where | event), flush=True) if target.as_json else views.event(event)
            if (printed := printed + 1) == count:
                return
