"""The handler of `GetStatus`, which converts the node's status to the API's message."""

from typing import Any

from ascend_store.admin.handlers.context import HandlerContext
from ascend_store.admin.handlers.task import Handler
from ascend_store.v1 import admin_pb2 as pb


def handlers(context: HandlerContext) -> dict[str, Handler]:
    def get_status(*_: object) -> pb.GetStatusResponse:
        status = _known_fields(context.status(), pb.NodeStatus.DESCRIPTOR)
        for tier in status.keys() & {"disk", "backend"}:  # A backend may report extra fields.
            status[tier] = _known_fields(status[tier], pb.TierStatus.DESCRIPTOR)
        status["latencies"] = {
            name: pb.Latencies(**each) for name, each in status["latencies"].items()
        }
        return pb.GetStatusResponse(nodes=[pb.NodeStatus(**status)])

    return {"GetStatus": get_status}


def _known_fields(status: dict[str, Any], descriptor: Any) -> dict[str, Any]:
    """Return the entries of `status` for which the protobuf message has a field."""
    return {name: value for name, value in status.items() if name in descriptor.fields_by_name}
