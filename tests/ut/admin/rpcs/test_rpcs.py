"""How the admin process merges its nodes' replies, and how it cancels a call."""

import asyncio
import socket

import msgspec
import pytest

from ascend_store.admin.handlers.runner import HandlerRunner
from ascend_store.admin.handlers.task import Yield
from ascend_store.admin.messages import CancelCall, HandlerCall, HandlerReply, RpcError, ToNode
from ascend_store.admin.node_client import NodeClient
from ascend_store.admin.nodes import NodeReplies
from ascend_store.admin.rpcs import passthrough, rules
from ascend_store.admin.rpcs.context import Caller, RpcContext
from ascend_store.ipc.channel import Channel
from ascend_store.rules.store import RuleStore
from ascend_store.settings import Settings
from ascend_store.v1 import admin_pb2 as pb


class Fleet:
    name = "a"

    def __init__(self, refusing="", silent=""):
        self.refusing, self.silent, self.calls, self.rules = refusing, silent, [], RuleStore()
        self.context = RpcContext(Settings(), self.rules, self)

    def names(self):
        return list("abc")

    async def ask(self, call, nodes, timeout_s):
        self.calls.append(call)
        replies = {}
        for node in set(nodes or self.names()) - set(self.silent):
            response = pb.GetStatusResponse(nodes=[{"node": node}]).SerializeToString()
            refusal = HandlerReply(code="FAILED_PRECONDITION", error="no")
            replies[node] = refusal if node in self.refusing else HandlerReply(response=response)
        return NodeReplies(replies, [pb.Unreached(node=node) for node in self.silent])

    async def replicate(self, rules):
        return pb.Outcome(rules=self.rules.merge(rules))

    def call(self, request):
        rpcs = passthrough.calls(self.context) | rules.calls(self.context)
        return asyncio.run(rpcs[type(request).__name__.removesuffix("Request")](request, Caller()))

    def refusal(self, request):
        with pytest.raises(RpcError) as caught:
            self.call(request)
        return caught.value.code


def names(entries):
    return "".join(entry.node for entry in entries)


def test_a_refusal_fails_the_call_only_if_no_other_node_replied():
    response = Fleet(refusing="b", silent="c").call(pb.GetStatusRequest())
    assert (names(response.nodes), sorted(names(response.unreached))) == ("a", ["b", "c"])
    assert Fleet(refusing="b").refusal(pb.GetStatusRequest(node="b")) == "FAILED_PRECONDITION"
    assert Fleet(refusing="abc").refusal(pb.GetStatusRequest()) == "FAILED_PRECONDITION"
    assert Fleet(silent="a").refusal(pb.DrainRequest()) == "UNAVAILABLE"


def test_status_is_paged_by_node():
    first = Fleet().call(pb.GetStatusRequest(page_size=2))
    last = Fleet().call(pb.GetStatusRequest(page_size=2, page_token=first.next_page_token))
    assert (names(first.nodes), names(last.nodes), last.next_page_token) == ("ab", "c", "")


def test_the_admin_process_does_not_forward_token_ids_to_nodes():
    fleet, prompt = Fleet(), pb.Prompt(token_ids=[1, 2], cache_salt="salt")
    asyncio.run(fleet.context.ask(pb.LocateRequest(prompt=prompt), Caller()))
    assert pb.LocateRequest.FromString(fleet.calls[0].request).prompt == pb.Prompt()


def test_an_unknown_engine_is_unavailable_rather_than_not_found_while_a_node_is_unreachable():
    request = pb.SetModeRequest(switch={"engine": "e", "mode": pb.MODE_OFF})
    assert Fleet().refusal(request) == "NOT_FOUND"
    assert Fleet(silent="c").refusal(request) == "UNAVAILABLE"


def test_rules_are_bounded_and_removing_one_makes_room():
    def quota(tenant, max_bytes):
        return pb.SetQuotaRequest(quota={"tenant": tenant, "max_bytes": max_bytes})

    fleet = Fleet()
    fleet.rules.merge(pb.Rule(name=f"quota/{i}", quota={"max_bytes": 1}) for i in range(4096))
    assert fleet.refusal(quota("new", 1)) == "RESOURCE_EXHAUSTED"
    for request in (quota("0", 2), quota("1", 0), quota("new", 1)):
        assert fleet.call(request).outcome.rules


def test_a_cancelled_call_closes_its_handler_on_the_node():
    steps = []

    def handler(*_):
        try:
            yield Yield.WAIT
        finally:
            steps.append("closed")

    async def give_up(sock):
        task = asyncio.create_task(NodeClient(sock).call(HandlerCall(method="Drain")))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(give_up(theirs))
        channel = Channel(ours, msgspec.msgpack.Decoder(ToNode))
        channel.fill()
        call, cancel = channel.take()
    runner = HandlerRunner({"Drain": handler}, steps.append)
    runner.submit(call)
    runner.advance()
    assert isinstance(cancel, CancelCall) and runner.is_waiting and not steps
    runner.cancel(cancel.id)
    assert steps == ["closed"] and not runner.is_waiting
