"""The node's part of an invalidation. It stores the new epochs in the backend, and waits for the
other nodes that share the backend to confirm them.

`admin/rpcs/invalidation.py` has the whole sequence. Each call takes an `Outcome` whose rules name
the namespaces. It returns an `Outcome` whose rules have the epochs that this node knows afterwards.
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
"""How long each step of an invalidation waits for the backend or for other nodes.

It is longer than the pause before a failed tier is tried again, so that a step can succeed on a
backend that has just recovered.
"""
WAIT_S_PER_NAMESPACE = 0.02
_MODEL_PREFIX = "model/"


def handlers(context: HandlerContext) -> dict[str, Handler]:
    return {
        "RecordEpochs": lambda request, _: record_epochs(context, request),
        "ConfirmEpochs": lambda request, _: confirm_epochs(context, request),
        "ConfirmEpochsOrForget": lambda request, _: confirm_epochs(
            context, request, forget_absent=True
        ),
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
    context: HandlerContext, request: pb.Outcome, forget_absent: bool = False
) -> Task[pb.Outcome]:
    """Have all nodes that share this node's backend read the latest epochs from it, and confirm.

    Those nodes are found on the roster, which is the backend's list of the nodes that use it.

    In the request, `nodes` have already confirmed through the fleet, and `unreached` are known to
    be absent, so this waits for neither. In the result, `nodes` have confirmed and `unreached` have
    not. With `forget_absent`, the nodes that do not confirm are removed from the roster. If the
    request has a `model_marker`, the namespaces that the other nodes know for that model are synced
    too.
    """
    roster, tier_client = context.node.tier_lookups.roster, _backend(context)
    namespaces, already_confirmed = _namespaces(request), set(request.nodes)
    if roster is None or tier_client is None:
        return pb.Outcome(rules=_epochs(context, namespaces))
    known_absent = {each.node for each in request.unreached}
    confirmed: set[str] = set()
    absent: dict[str, RosterEntry] = {}

    def collect_confirmations(pending: PendingAnnouncement) -> Task[None]:
        yield from _await_confirmations(context, tier_client, roster, pending, known_absent)
        confirmed.update(pending.confirmed.values())
        unconfirmed = roster.unconfirmed(pending)
        absent.update((entry.id, entry) for entry in unconfirmed if not roster.has_expired(entry))
        known_absent.update(entry.name for entry in unconfirmed)
        to_forget = [entry for entry in unconfirmed if forget_absent or roster.has_expired(entry)]
        yield from _forget(context, tier_client, roster, to_forget)

    for model in _models(request):
        after: str | None = ""
        while after is not None:
            pending = roster.ask_for_namespaces(model, after, already_confirmed)
            yield from collect_confirmations(pending)
            namespaces = sorted(set(namespaces).union(*pending.answers))
            after = pending.next_after
    for batch in batches(namespaces):
        yield from collect_confirmations(roster.announce_epochs(batch, already_confirmed))
    yield from _sync_with_backend(context, namespaces)  # Another node may have raised an epoch.
    unreached = [_unreached(context, entry) for entry in absent.values()]
    return pb.Outcome(
        rules=_epochs(context, namespaces), nodes=sorted(confirmed), unreached=unreached
    )


def model_marker(model: str) -> pb.Rule:
    """Return a `Rule` message whose name means "all namespaces of this model".

    It is never applied as a rule. It only carries the model's name in the `rules` of a request to
    `confirm_epochs`.
    """
    return pb.Rule(name=_MODEL_PREFIX + model)


def _sync_with_backend(context: HandlerContext, namespaces: list[str]) -> Task[None]:
    """Wait until this node and the backend have the same epoch for each of these namespaces.

    Raise `RpcError` on a timeout.
    """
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
    known_absent: set[str],
) -> Task[None]:
    """Wait up to `WAIT_S` for the nodes that share the backend to confirm an announcement.

    `pending` is the announcement that this node has posted in the backend, and it is withdrawn
    afterwards. The nodes named in `known_absent` are not waited for. This raises `RpcError` if the
    backend itself has failed.
    """
    deadline = context.clock() + WAIT_S
    try:
        while context.clock() < deadline:
            names = {entry.name for entry in roster.unconfirmed(pending)}
            if pending.is_counted and names <= known_absent:
                return
            yield Yield.WAIT
    finally:
        roster.withdraw(pending)
    if not pending.is_counted or not pending.was_posted:
        raise _backend_failure(context, tier_client, was_read=pending.is_counted)


def _forget(
    context: HandlerContext, tier_client: TierClient, roster: Roster, entries: list[RosterEntry]
) -> Task[None]:
    """Remove these nodes from the backend's list of the nodes that use it (the roster).

    This waits until the backend has stored the change.
    """
    roster.forget(entries)
    deadline = context.clock() + WAIT_S
    while entries and roster.has_changes_due:
        if context.clock() > deadline:
            raise _backend_failure(context, tier_client, was_read=True)
        yield Yield.WAIT


def _unreached(context: HandlerContext, entry: RosterEntry) -> pb.Unreached:
    minutes = max(0, round((context.rules.clock() - entry.renewed_at) / 60))
    risk = "has pages on its disk" if entry.has_disk else "may still be serving from its memory"
    error = f"it shares the backend and {risk}, but has not confirmed"
    return pb.Unreached(node=entry.name, error=f"{error} (last seen {minutes} min ago)")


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
    return next((each for each in context.node.tier_clients if each.tier is Tier.BACKEND), None)


def _namespaces(request: pb.Outcome) -> list[str]:
    return [rule.invalidation.namespace for rule in request.rules if rule.HasField("invalidation")]


def _models(request: pb.Outcome) -> list[str]:
    names = (rule.name for rule in request.rules)
    return [name.removeprefix(_MODEL_PREFIX) for name in names if name.startswith(_MODEL_PREFIX)]


def _epochs(context: HandlerContext, namespaces: list[str]) -> list[pb.Rule]:
    return [invalidation(name, context.rules.epoch(name)) for name in namespaces]
