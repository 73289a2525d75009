"""gRPC's standard health service. It needs no token, since probes carry none."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from ascend_store.admin.messages import HandlerCall, RpcError
from ascend_store.admin.node_client import NodeClient
from ascend_store.admin.server.dispatch import SERVICE
from ascend_store.compat import timeout
from ascend_store.v1 import admin_pb2 as pb
from ascend_store.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

_NAME = "grpc.health.v1.Health"
_TIMEOUT_S, _WATCH_S = 5.0, 1.0


class Health:
    """Reports SERVING while the node responds, has no fault, and is not draining."""

    def __init__(self, node_client: NodeClient) -> None:
        self._node_client = node_client
        self._status_call: asyncio.Task[bool] | None = None

    def handler(self) -> grpc.GenericRpcHandler:
        """Return the gRPC handler of the health service."""
        codec = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        handlers = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codec),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codec),
        }
        return grpc.method_handlers_generic_handler(_NAME, handlers)

    async def _check(self, request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        response = await self._state(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the service is {SERVICE.full_name}")
        return response

    async def _watch(self, request: Any, _: object) -> AsyncIterator[Any]:
        last = None
        while True:
            if (response := await self._state(request.service)) != last:
                yield (last := response)
            await asyncio.sleep(_WATCH_S)

    async def _state(self, service: str) -> Any:
        if service not in ("", SERVICE.full_name):
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        if (
            self._status_call is None or self._status_call.done()
        ):  # Concurrent probes share one call.
            self._status_call = asyncio.create_task(self._is_serving())
        is_serving = await asyncio.shield(self._status_call)
        return HealthCheckResponse(status="SERVING" if is_serving else "NOT_SERVING")

    async def _is_serving(self) -> bool:
        if any(self._node_client.faults.values()):
            return False
        try:
            async with timeout(_TIMEOUT_S):
                answer = await self._node_client.call(HandlerCall(method="GetStatus"))
        except (TimeoutError, RpcError):
            return False
        return not pb.GetStatusResponse.FromString(answer.response).nodes[0].draining
