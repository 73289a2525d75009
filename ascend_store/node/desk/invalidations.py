"""The node's part of an invalidation: recording epochs, and having the backend's nodes confirm.

`admin/invalidation.py` has the whole sequence. Each call takes an `Outcome`, whose rules name the
namespaces, and returns one whose rules have the epochs that this node knows afterwards.
"""

import time

from ascend_store.core.pages import Tier
from ascend_store.core.rules import invalidation
from ascend_store.node.desk.context import Context
from ascend_store.node.desk.messages import RefusalError
from ascend_store.node.desk.work import Handler, Pause, Work
from ascend_store.node.lower.link import Link
from ascend_store.node.roster import Entry, RollCall, Roster, batches
from ascend_store.v1 import admin_pb2 as pb

WAIT_S = 5.0
"""How long each step waits for the backend or for other nodes. It exceeds a link's backoff."""
WAIT_S_PER_NAMESPACE = 0.02
_MODEL_PREFIX = "model/"


def handlers(node: Context) -> dict[str, Handler]:
    return {
        "RecordEpochs": lambda request, _: record_epochs(node, request),
        "ConfirmEpochs": lambda request, _: confirm_epochs(node, request),
        "ConfirmEpochsOrForget": lambda request, _: confirm_epochs(node, request, forgets=True),
    }


def record_epochs(node: Context, request: pb.Outcome) -> Work[pb.Outcome]:
    """Bring this node and its backend, if it has one, to the same epoch for each namespace.

    If the backend fails, the result lists this node as unreached, with the cause.
    """
    outcome, namespaces = pb.Outcome(), _namespaces(request)
    try:
        yield from _sync_with_backend(node, namespaces)
    except RefusalError as error:
        outcome.unreached.add(node=node.name, error=str(error))
    outcome.rules.extend(_epochs(node, namespaces))
    return outcome


def confirm_epochs(node: Context, request: pb.Outcome, forgets: bool = False) -> Work[pb.Outcome]:
    """Have every node on the backend's roster sync its epochs with the backend's records.

    The result names the nodes that have confirmed and those that have not. The request names the
    nodes that have confirmed through the fleet, and as unreached those not worth waiting for. With
    `forgets`, the nodes that do not confirm are taken off the roster.

    If the request has a `model_marker`, that model's namespaces on those nodes are synced too.
    """
    roster, link = node.tiers.searches.roster, _backend(node)
    namespaces, excused = _namespaces(request), set(request.nodes)
    if roster is None or link is None:
        return pb.Outcome(rules=_epochs(node, namespaces))
    given_up = {each.node for each in request.unreached}
    confirmed: set[str] = set()
    absent: dict[str, Entry] = {}

    def finish(roll_call: RollCall) -> Work[None]:
        yield from _await_confirmations(node, link, roster, roll_call, given_up)
        confirmed.update(roll_call.confirmed.values())
        silent = roster.unconfirmed(roll_call)
        absent.update((entry.id, entry) for entry in silent if not roster.has_expired(entry))
        given_up.update(entry.name for entry in silent)
        gone = [entry for entry in silent if forgets or roster.has_expired(entry)]
        yield from _forget(node, link, roster, gone)

    for model in _models(request):
        after: str | None = ""
        while after is not None:
            roll_call = roster.ask_for_namespaces(model, after, excused)
            yield from finish(roll_call)
            namespaces, after = (
                sorted(set(namespaces).union(*roll_call.answers)),
                roll_call.next_after,
            )
    for batch in batches(namespaces):
        yield from finish(roster.call_roll(batch, excused))
    yield from _sync_with_backend(node, namespaces)  # Another node may have raised an epoch.
    unreached = [_absence(node, entry) for entry in absent.values()]
    return pb.Outcome(rules=_epochs(node, namespaces), nodes=sorted(confirmed), unreached=unreached)


def model_marker(model: str) -> pb.Rule:
    """Return what stands for all namespaces of a model among the rules of a request."""
    return pb.Rule(name=_MODEL_PREFIX + model)


def _sync_with_backend(node: Context, namespaces: list[str]) -> Work[None]:
    if (link := _backend(node)) is None:
        return
    epochs = node.tiers.searches.epochs
    ticket, unsynced = epochs.new_ticket(), namespaces
    deadline = time.monotonic() + WAIT_S + WAIT_S_PER_NAMESPACE * len(unsynced)
    while unsynced := [name for name in unsynced if not epochs.sync(name, ticket)]:
        if time.monotonic() > deadline or not (link.moves_data or node.tiers.ranks):
            raise _backend_failure(node, link, epochs.was_read(unsynced[0], ticket))
        yield Pause.WAIT


def _await_confirmations(
    node: Context, link: Link, roster: Roster, roll_call: RollCall, given_up: set[str]
) -> Work[None]:
    """Wait until every node but those given up has confirmed, or for `WAIT_S`, and end the call."""
    deadline = time.monotonic() + WAIT_S
    try:
        while time.monotonic() < deadline:
            names = {entry.name for entry in roster.unconfirmed(roll_call)}
            if roll_call.is_counted and names <= given_up:
                return
            yield Pause.WAIT
    finally:
        roster.end_roll_call(roll_call)
    if not roll_call.is_counted or not roll_call.was_posted:
        raise _backend_failure(node, link, was_read=roll_call.is_counted)


def _forget(node: Context, link: Link, roster: Roster, entries: list[Entry]) -> Work[None]:
    roster.forget(entries)
    deadline = time.monotonic() + WAIT_S
    while entries and roster.has_changes_due:
        if time.monotonic() > deadline:
            raise _backend_failure(node, link, was_read=True)
        yield Pause.WAIT


def _absence(node: Context, entry: Entry) -> pb.Unreached:
    minutes = max(0, round((node.rules.clock() - entry.renewed_at) / 60))
    holds = "has pages on its disk" if entry.has_disk else "may still be serving from its memory"
    error = f"it shares the backend and {holds}, but has not confirmed"
    return pb.Unreached(node=entry.name, error=f"{error} (last sign of life: {minutes} min ago)")


def _backend_failure(node: Context, link: Link, was_read: bool) -> RefusalError:
    if not link.moves_data and not node.tiers.ranks.can_run_slot_calls:
        cause = "is bound to the device, and no rank of this release is attached to reach it"
    elif not link.is_connected:
        cause = f"is down: {link.error or 'it is still connecting'}"
    elif was_read:
        cause = "refuses writes"
    else:
        cause = "does not answer"
    return RefusalError("UNAVAILABLE", f"the backend of node {node.name} ({link.label}) {cause}")


def _backend(node: Context) -> Link | None:
    return next((link for link in node.tiers.links if link.tier is Tier.BACKEND), None)


def _namespaces(request: pb.Outcome) -> list[str]:
    return [rule.invalidation.namespace for rule in request.rules if rule.HasField("invalidation")]


def _models(request: pb.Outcome) -> list[str]:
    names = (rule.name for rule in request.rules)
    return [name.removeprefix(_MODEL_PREFIX) for name in names if name.startswith(_MODEL_PREFIX)]


def _epochs(node: Context, namespaces: list[str]) -> list[pb.Rule]:
    return [invalidation(name, node.rules.epoch(name)) for name in namespaces]
