"""The node's status, as the API gives it."""

from typing import Any

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.task import Handler
from ascend_store.v1 import admin_pb2 as pb


def handlers(context: HandlerContext) -> dict[str, Handler]:
    def get_status(*_: object) -> pb.GetStatusResponse:
        status = _known(context.status(), pb.NodeStatus.DESCRIPTOR)
        for tier in status.keys() & {"disk", "backend"}:  # a backend may have figures of its own
            status[tier] = _known(status[tier], pb.TierStatus.DESCRIPTOR)
        status["latencies"] = {n: pb.Latencies(**each) for n, each in status["latencies"].items()}
        return pb.GetStatusResponse(nodes=[pb.NodeStatus(**status)])

    return {"GetStatus": get_status}


def _known(status: dict[str, Any], message: Any) -> dict[str, Any]:
    return {name: value for name, value in status.items() if name in message.fields_by_name}
