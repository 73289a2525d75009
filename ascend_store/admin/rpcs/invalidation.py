"""The `Invalidate` call. It succeeds only if no node can serve an earlier page afterwards.

1. Every node that can be reached syncs its epochs, so that the highest one in use becomes known.
   The new epoch must exceed that one to have any effect, and no clock can guarantee that it does.
   For a model, the nodes also report the model's namespaces that this node does not know.
2. The next epoch becomes a rule, here and across the fleet.
3. Every node syncs again, which writes the new epoch to the backends and confirms it.

An error in step 1 or 3 fails the call, but the rule is still made. It protects the nodes that it
reaches, and the other nodes apply it when they are back.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ascend_store.admin.handlers.invalidation import WAIT_S, WAIT_S_PER_NAMESPACE, model_marker
from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.admin.rpcs import names
from ascend_store.admin.rpcs.context import Caller, RpcContext
from ascend_store.rules.model import MAX_EPOCH, model_cutoff
from ascend_store.rules.store import RuleStore, invalidation, member_rule_name
from ascend_store.v1 import admin_pb2 as pb

_SHARE_OF_DEADLINE = 0.2
"""The fraction of the caller's deadline for which an invalidation waits each time that it calls the
nodes.

It calls them up to four times in sequence to sync epochs, and needs the remaining time to replicate
its rule.
"""


async def invalidate(
    context: RpcContext, request: pb.InvalidateRequest, caller: Caller
) -> pb.InvalidateResponse:
    """Raise the epoch of a namespace, or of all of a model's namespaces, on every node."""
    rules = context.rules
    sync = _EpochSync(context, caller, _namespaces(rules, request), request.forget_absent)
    await sync.run(request.model)
    if not (namespaces := sorted(sync.namespaces)):
        raise names.unknown("model", request.model, names.models(rules))
    cutoffs = _cutoffs(rules, request.model)
    new_rules = [invalidation(name, rules.next_epoch(name), caller.author) for name in namespaces]
    if any(
        rule.invalidation.epoch <= rules.epoch(rule.invalidation.namespace) for rule in new_rules
    ):
        raise RpcError(
            "RESOURCE_EXHAUSTED",
            "this namespace has reached the last epoch: give its engines a new cache_prefix",
        )
    outcome = await context.nodes.replicate(new_rules + cutoffs)
    sync.namespaces.update(rule.invalidation.namespace for rule in cutoffs)
    sync.record_absent(outcome.unreached)
    await sync.run()
    if sync.failures:
        raise RpcError(
            "UNAVAILABLE",
            f"{sync.failures[0]}. The invalidation is in effect on node {context.nodes.name}, but "
            "other nodes may go on serving the earlier pages. Invalidate again when that is fixed",
        )

    absent = sync.absent
    if context.settings.fleet:
        for rule in rules.in_force("member/"):
            if rule.member not in outcome.nodes:
                absent.setdefault(rule.member, "it is a member of the fleet, and is not running")
    response = pb.InvalidateResponse()
    if request.forget_absent and context.nodes.name in outcome.nodes:
        response.forgotten.extend(await _forget(context, caller, absent))
    response.outcome.rules.extend(new_rules)
    response.outcome.nodes.extend(sorted((sync.confirmed | set(outcome.nodes)) - absent.keys()))
    for node, error in sorted(absent.items()):
        if node not in response.forgotten:
            response.outcome.unreached.add(node=node, error=error)
    return response


def _namespaces(rules: RuleStore, request: pb.InvalidateRequest) -> set[str]:
    if bool(request.namespace) == bool(request.model):
        raise RpcError("INVALID_ARGUMENT", "give one of namespace and model")
    if request.namespace:
        return {names.one_namespace(rules, request.namespace)}
    return {info.id for info in rules.namespaces.values() if request.model in info.models}


def _cutoffs(rules: RuleStore, model: str) -> list[pb.Rule]:
    """Return a list with one rule, which invalidates the pages saved until now in every namespace
    of `model`. Return an empty list if `model` is "".

    The rule names the model instead of a namespace, so it also covers the model's namespaces that
    no running node knows of.
    """
    now = min(max(0, int(rules.clock())), MAX_EPOCH - 1)
    return [invalidation(model_cutoff(model), now)] if model else []


async def _forget(context: RpcContext, caller: Caller, absent: Collection[str]) -> list[str]:
    """Remove the nodes named in `absent` from the fleet's members, and return their sorted names.

    An empty name in `absent` means that the fleet itself is unreachable, and is left out.
    """
    rules, forgotten = context.rules, sorted(filter(None, absent))
    others = (member_rule_name(name) for name in forgotten if name != context.nodes.name)
    members = [name for name in others if rules.get(name)]
    if members:
        await context.nodes.replicate([rules.tombstone(name, caller.author) for name in members])
    return forgotten


@dataclass
class _EpochSync:
    """Brings every node that can be reached, and every backend, to the highest epochs in use."""

    context: RpcContext
    caller: Caller
    namespaces: set[str]
    forget_absent: bool
    confirmed: set[str] = field(default_factory=set)
    absent: dict[str, str] = field(default_factory=dict)
    """For each node that did not take part in some step of the invalidation, the reason why, by the
    node's name.
    """
    failures: list[str] = field(default_factory=list)

    async def run(self, model: str = "") -> None:
        """Bring all nodes and backends to the highest epoch that any of them has for each
        namespace.

        First, each node syncs its epochs with its own backend. Then one node is chosen for each
        backend, and it asks all other nodes that use that backend to sync too. If `model` is given,
        the namespaces that those other nodes know for that model are added to the ones being
        invalidated.
        """
        own_name = self.context.nodes.name
        recorded = await self._ask("RecordEpochs", nodes=(), confirmed=())
        by_backend = await self._group_by_backend(list(recorded))
        coordinators = []
        for nodes in by_backend.values():
            if healthy := [node for node in nodes if not recorded[node].unreached]:
                coordinators.append(own_name if own_name in healthy else healthy[0])
            else:
                self.failures.append(recorded[nodes[0]].unreached[0].error)
        if coordinators:
            method = "ConfirmEpochsOrForget" if self.forget_absent else "ConfirmEpochs"
            confirmed = recorded.keys() if self.context.settings.fleet else ()
            for outcome in (await self._ask(method, coordinators, confirmed, model)).values():
                self.confirmed.update(outcome.nodes)
                self.record_absent(outcome.unreached)

    def record_absent(self, unreached: Sequence[pb.Unreached]) -> None:
        for each in unreached:
            self.absent.setdefault(each.node, each.error)

    async def _ask(
        self, method: str, nodes: Sequence[str], confirmed: Collection[str], model: str = ""
    ) -> dict[str, pb.Outcome]:
        """Run the handler `method` of `handlers/invalidation.py` on these nodes, or on all nodes.

        Adopt the epochs in the replies, and return each reply by its node's name. `confirmed` names
        the nodes whose confirmation the handler need not wait for.
        """
        request = pb.Outcome(
            rules=[invalidation(name, 0) for name in sorted(self.namespaces)],
            nodes=confirmed,
            unreached=[pb.Unreached(node=name) for name in self.absent],
        )
        if model:
            request.rules.append(model_marker(model))
        # Wait longer than the node's own timeouts, since its error says what it was waiting for.
        num_waits = 1 if method == "RecordEpochs" else 3
        wait_s = 1 + num_waits * (WAIT_S + WAIT_S_PER_NAMESPACE * len(self.namespaces))
        timeout_s = min(wait_s, _SHARE_OF_DEADLINE * self.caller.deadline_s)
        call = HandlerCall(method=method, request=request.SerializeToString())
        replies, unreached = await self.context.nodes.ask(call, nodes, timeout_s)
        for each in unreached:
            # Without this node's reply, nothing shows that its backend has the epoch.
            if nodes or each.node == self.context.nodes.name:
                self.failures.append(f"node {each.node} was not reached: {each.error}")
        self.record_absent(unreached)
        outcomes = {}
        for node, reply in replies.items():
            if not reply.code:
                outcomes[node] = pb.Outcome.FromString(reply.response)
            elif reply.code != "UNIMPLEMENTED":  # An older release needs only the rule.
                self.failures.append(reply.error)
        for rule in (rule for outcome in outcomes.values() for rule in outcome.rules):
            self.namespaces.add(rule.invalidation.namespace)
            self.context.rules.learn_epoch(rule.invalidation.namespace, rule.invalidation.epoch)
        return outcomes

    async def _group_by_backend(self, nodes: list[str]) -> dict[str, list[str]]:
        """Group the nodes by the name of their backend, leaving out nodes that have none."""
        if nodes in ([], [self.context.nodes.name]):
            return {"": nodes} if nodes and self.context.settings.backend else {}
        status = await self.context.gather(
            pb.GetStatusRequest(), pb.GetStatusResponse, self.caller, nodes=nodes
        )
        self.record_absent(status.unreached)
        groups: dict[str, list[str]] = {}
        for node in status.nodes:
            if node.backend.name:
                groups.setdefault(node.backend.name, []).append(node.node)
        return groups
