"""The node's part of an invalidation: recording epochs, and having the backend's nodes confirm.

`admin/rpcs/invalidation.py` has the whole sequence. Each call takes an `Outcome`, whose rules name
the namespaces, and returns one whose rules have the epochs that this node knows afterwards.
"""

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.task import Handler, Task, Yield
from ascend_store.admin.messages import RpcError
from ascend_store.core.pages import Tier
from ascend_store.node.invalidation.roster import PendingAnnouncement, Roster, RosterEntry, batches
from ascend_store.node.tiers.tier_client import TierClient
from ascend_store.rules.store import invalidation
from ascend_store.v1 import admin_pb2 as pb

WAIT_S = 5.0
"""How long each step waits for the backend or for other nodes. It exceeds a tier's backoff."""
WAIT_S_PER_NAMESPACE = 0.02
_MODEL_PREFIX = "model/"


def handlers(context: HandlerContext) -> dict[str, Handler]:
    return {
        "RecordEpochs": lambda request, _: record_epochs(context, request),
        "ConfirmEpochs": lambda request, _: confirm_epochs(context, request),
        "ConfirmEpochsOrForget": lambda request, _: confirm_epochs(context, request, forgets=True),
    }


def record_epochs(context: HandlerContext, request: pb.Outcome) -> Task[pb.Outcome]:
    """Bring this node and its backend, if it has one, to the same epoch for each namespace.

    If the backend fails, the result lists this node as unreached, with the cause.
    """
    outcome, namespaces = pb.Outcome(), _namespaces(request)
    try:
        yield from _sync_with_backend(context, namespaces)
    except RpcError as error:
        outcome.unreached.add(node=context.name, error=str(error))
    outcome.rules.extend(_epochs(context, namespaces))
    return outcome


def confirm_epochs(
    context: HandlerContext, request: pb.Outcome, forgets: bool = False
) -> Task[pb.Outcome]:
    """Have every node on the backend's roster sync its epochs with the backend's records.

    The result names the nodes that have confirmed and those that have not. The request names the
    nodes that have confirmed through the fleet, and as unreached those not worth waiting for. With
    `forgets`, the nodes that do not confirm are taken off the roster.

    If the request has a `model_marker`, that model's namespaces on those nodes are synced too.
    """
    roster, tier_client = context.node.tier_lookups.roster, _backend(context)
    namespaces, excused = _namespaces(request), set(request.nodes)
    if roster is None or tier_client is None:
        return pb.Outcome(rules=_epochs(context, namespaces))
    given_up = {each.node for each in request.unreached}
    confirmed: set[str] = set()
    absent: dict[str, RosterEntry] = {}

    def finish(pending: PendingAnnouncement) -> Task[None]:
        yield from _await_confirmations(context, tier_client, roster, pending, given_up)
        confirmed.update(pending.confirmed.values())
        silent = roster.unconfirmed(pending)
        absent.update((entry.id, entry) for entry in silent if not roster.has_expired(entry))
        given_up.update(entry.name for entry in silent)
        gone = [entry for entry in silent if forgets or roster.has_expired(entry)]
        yield from _forget(context, tier_client, roster, gone)

    for model in _models(request):
        after: str | None = ""
        while after is not None:
            pending = roster.ask_for_namespaces(model, after, excused)
            yield from finish(pending)
            namespaces, after = (
                sorted(set(namespaces).union(*pending.answers)),
                pending.next_after,
            )
    for batch in batches(namespaces):
        yield from finish(roster.announce_epochs(batch, excused))
    yield from _sync_with_backend(context, namespaces)  # Another node may have raised an epoch.
    unreached = [_absence(context, entry) for entry in absent.values()]
    return pb.Outcome(
        rules=_epochs(context, namespaces), nodes=sorted(confirmed), unreached=unreached
    )


def model_marker(model: str) -> pb.Rule:
    """Return what stands for all namespaces of a model among the rules of a request."""
    return pb.Rule(name=_MODEL_PREFIX + model)


def _sync_with_backend(context: HandlerContext, namespaces: list[str]) -> Task[None]:
    if (tier_client := _backend(context)) is None:
        return
    epochs = context.node.tier_lookups.epochs
    ticket, unsynced = epochs.new_ticket(), namespaces
    deadline = context.clock() + WAIT_S + WAIT_S_PER_NAMESPACE * len(unsynced)
    while unsynced := [name for name in unsynced if not epochs.sync(name, ticket)]:
        if context.clock() > deadline or not (tier_client.moves_data or context.node.ranks):
            raise _backend_failure(context, tier_client, epochs.was_read(unsynced[0], ticket))
        yield Yield.WAIT


def _await_confirmations(
    context: HandlerContext,
    tier_client: TierClient,
    roster: Roster,
    pending: PendingAnnouncement,
    given_up: set[str],
) -> Task[None]:
    """Wait until every node but those given up has confirmed, or for `WAIT_S`, and end the call."""
    deadline = context.clock() + WAIT_S
    try:
        while context.clock() < deadline:
            names = {entry.name for entry in roster.unconfirmed(pending)}
            if pending.is_counted and names <= given_up:
                return
            yield Yield.WAIT
    finally:
        roster.withdraw(pending)
    if not pending.is_counted or not pending.was_posted:
        raise _backend_failure(context, tier_client, was_read=pending.is_counted)


def _forget(
    context: HandlerContext, tier_client: TierClient, roster: Roster, entries: list[RosterEntry]
) -> Task[None]:
    roster.forget(entries)
    deadline = context.clock() + WAIT_S
    while entries and roster.has_changes_due:
        if context.clock() > deadline:
            raise _backend_failure(context, tier_client, was_read=True)
        yield Yield.WAIT


def _absence(context: HandlerContext, entry: RosterEntry) -> pb.Unreached:
    minutes = max(0, round((context.rules.clock() - entry.renewed_at) / 60))
    holds = "has pages on its disk" if entry.has_disk else "may still be serving from its memory"
    error = f"it shares the backend and {holds}, but has not confirmed"
    return pb.Unreached(node=entry.name, error=f"{error} (last sign of life: {minutes} min ago)")


def _backend_failure(context: HandlerContext, tier_client: TierClient, was_read: bool) -> RpcError:
    if not tier_client.moves_data and not context.node.ranks.can_run_slot_calls:
        cause = "is bound to the device, and no rank of this release is attached to reach it"
    elif not tier_client.is_connected:
        cause = f"is down: {tier_client.error or 'it is still connecting'}"
    elif was_read:
        cause = "refuses writes"
    else:
        cause = "does not answer"
    return RpcError(
        "UNAVAILABLE", f"the backend of node {context.name} ({tier_client.label}) {cause}"
    )


def _backend(context: HandlerContext) -> TierClient | None:
    return next(
        (
            tier_client
            for tier_client in context.node.tier_clients
            if tier_client.tier is Tier.BACKEND
        ),
        None,
    )


def _namespaces(request: pb.Outcome) -> list[str]:
    return [rule.invalidation.namespace for rule in request.rules if rule.HasField("invalidation")]


def _models(request: pb.Outcome) -> list[str]:
    names = (rule.name for rule in request.rules)
    return [name.removeprefix(_MODEL_PREFIX) for name in names if name.startswith(_MODEL_PREFIX)]


def _epochs(context: HandlerContext, namespaces: list[str]) -> list[pb.Rule]:
    return [invalidation(name, context.rules.epoch(name)) for name in namespaces]
