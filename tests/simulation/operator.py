"""The admin process of a node that is in no fleet, reduced to what `invalidate` needs."""

from ascend_store.admin.handlers.runner import HandlerRunner
from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.admin.nodes import NodeReplies, timed_out
from ascend_store.admin.rpcs import invalidation
from ascend_store.admin.rpcs.context import Caller, RpcContext
from ascend_store.rules.store import RuleStore
from ascend_store.v1 import admin_pb2 as pb
from tests.simulation.kernel import Signal, kernel


class AdminSupervisor:
    """A stand-in for `AdminProcessSupervisor` that runs the real handlers, with no process."""

    def __init__(self, settings, loop, rules, handlers, is_required):
        self.answers, self.answered = {}, Signal()
        self.runner = HandlerRunner(handlers, self._on_reply)

    def tick(self):
        self.runner.advance()

    def close(self):
        pass

    def _on_reply(self, answer):
        self.answers[answer.id] = answer
        self.answered.notify_all()


class _OwnNode:
    """The admin process's view of its node. Its coroutines block in simulated time."""

    def __init__(self, node):
        self.name, self._server, self._admin = node.name, node.server, node.admin
        self.rules = RuleStore(node.wall_clock)
        self.rules.merge(self._server.node.memory.rules)
        self.rules.listeners.append(self._forward)

    async def ask(self, call, nodes, timeout_s):
        admin, call.id = self._admin, next(kernel.ids)
        self._server.loop.post(lambda: admin.runner.submit(call))
        admin.answered.wait_for(lambda: call.id in admin.answers, timeout_s)
        if call.id in admin.answers:
            return NodeReplies({self.name: admin.answers.pop(call.id)}, [])
        self._server.loop.post(lambda: admin.runner.cancel(call.id))
        return NodeReplies({}, [timed_out(self.name, timeout_s)])

    async def replicate(self, rules):
        self.rules.merge(rules)
        request = pb.ListPagesRequest(page_size=1).SerializeToString()
        answers = await self.ask(HandlerCall(method="ListPages", request=request), (), 5.0)
        return pb.Outcome(rules=rules, nodes=answers.by_node, unreached=answers.unreached)

    def _forward(self, rule):
        self._server.loop.post(lambda: self._server.node.memory.rules.merge([rule]))


def invalidate(node, namespace):
    """Run the real `Invalidate` call on a node, and return whether the command would exit 0."""
    if node.server is None:
        return False
    own = _OwnNode(node)
    own.rules.merge([pb.Rule(name=f"max_age/{namespace}")])  # This makes the namespace known.
    context, request = RpcContext(node.settings, own.rules, own), pb.InvalidateRequest()
    request.namespace = namespace
    try:
        invalidation.invalidate(context, request, Caller("operator")).send(None)
    except StopIteration as end:
        kernel.note("invalidate on", node.name, "misses", list(end.value.outcome.unreached))
        return not end.value.outcome.unreached
    except RpcError as error:
        kernel.note("invalidate on", node.name, "fails:", error)
        return False
    raise AssertionError("the call waited for something that is not simulated")
