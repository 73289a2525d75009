"""The steps that every admin RPC passes: authorization, limits, the audit log and status codes."""

import asyncio
import json
import logging
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from math import inf
from typing import Any, NoReturn, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.json_format import MessageToDict, SerializeToJsonError
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from ascend_store.admin.messages import RpcError
from ascend_store.admin.rpcs.context import Caller, Rpc
from ascend_store.admin.server.access import CallerIdentity
from ascend_store.v1 import admin_pb2 as pb

logger = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["AdminService"]
_MAX_TEXT, _MAX_STREAMS = 4096, 64
_MAX_ERROR_BYTES = 2000  # Clients drop a status that is over 8 KiB once it is escaped.
_LOGGED_PROMPT_FIELDS = ("request_id", "model", "namespace", "tenant")

Grpc = grpc.aio.ServicerContext[bytes, bytes]
Identify = Callable[[Grpc], CallerIdentity]


def handler(rpcs: Mapping[str, Rpc], identify: Identify) -> grpc.GenericRpcHandler:
    """Return the gRPC handler of the admin API.

    Every RPC takes a single request, but is registered as client-streaming. gRPC then calls the
    method before reading the request, so the request of a caller who is not authenticated is never
    read into memory.
    """
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {}
    for name, rpc in rpcs.items():
        method = _Method(SERVICE.methods_by_name[name], rpc, identify)
        handlers[name] = (
            grpc.stream_stream_rpc_method_handler(method.stream)
            if SERVICE.methods_by_name[name].server_streaming
            else grpc.stream_unary_rpc_method_handler(method.answer)
        )
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


class _Method:
    """Wraps one RPC. `answer` serves a unary call, and `stream` a server-streaming call."""

    def __init__(self, method: MethodDescriptor, rpc: Rpc, identify: Identify) -> None:
        self._name, self._rpc, self._identify = method.name, rpc, identify
        self._request = GetMessageClass(method.input_type)
        self._is_change = method.GetOptions().idempotency_level != MethodOptions.NO_SIDE_EFFECTS
        self._num_streams = 0

    async def answer(self, _: object, context: Grpc) -> bytes:
        caller = await self._authorize(context)
        logged, outcome = {}, "CANCELLED"
        try:
            request = await self._read(context)
            if self._is_change:
                logged = _for_audit_log(request)
            response = await cast(Awaitable[Message], self._rpc(request, caller))
            outcome = "OK"
            return response.SerializeToString()
        except Exception as error:
            rpc_error = self._to_rpc_error(error)
            outcome = rpc_error.code
            await _abort(context, rpc_error)
        finally:
            if self._is_change:
                self._log(caller.author, outcome, logged)

    async def stream(self, _: object, context: Grpc) -> None:
        caller = await self._authorize(context)
        self._num_streams += 1
        try:
            if self._num_streams > _MAX_STREAMS:
                raise RpcError("RESOURCE_EXHAUSTED", f"the limit is {_MAX_STREAMS} streams")
            request = await self._read(context)
            async for response in cast(AsyncIterator[Message], self._rpc(request, caller)):
                await self._authorize(context)  # The caller's token may have been revoked.
                await context.write(response.SerializeToString())
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise  # The call has already ended.
        except Exception as error:
            await _abort(context, self._to_rpc_error(error))
        finally:
            self._num_streams -= 1

    async def _authorize(self, context: Grpc) -> Caller:
        """Return the caller, or abort the call if the caller is unknown or lacks the role."""
        author = ""
        try:
            author, is_admin = self._identify(context)
            if self._is_change and not is_admin:
                raise RpcError("PERMISSION_DENIED", f"{self._name} needs the admin role")
        except RpcError as rpc_error:
            self._log(author or f"an unauthenticated caller at {peer(context)}", rpc_error.code, {})
            await _abort(context, rpc_error)
        remaining_s = context.time_remaining()
        return Caller(author, inf if remaining_s is None else remaining_s)

    async def _read(self, context: Grpc) -> Message:
        if not isinstance(data := await context.read(), bytes):
            # If the request was too large, gRPC has already sent the caller that error.
            raise RpcError("INVALID_ARGUMENT", "the call has no request")
        try:
            request = self._request.FromString(data)
        except DecodeError:
            raise RpcError("INVALID_ARGUMENT", f"not a valid {self._name}Request") from None
        if len(data) > _MAX_TEXT:
            request.DiscardUnknownFields()
            _check_string_lengths(request)
        return request

    def _to_rpc_error(self, error: Exception) -> RpcError:
        if isinstance(error, RpcError):
            return error
        # The exception's own text could quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("%s failed with %s at\n%s", self._name, type(error).__name__, frames)
        return RpcError("INTERNAL", "the node's log has the traceback")

    def _log(self, author: str, outcome: str, request: dict[str, Any]) -> None:
        """Write an audit line. The caller's text is quoted as JSON, so it cannot forge a line."""
        fields = {"call": self._name, "request": request, "by": author, "outcome": outcome}
        is_admitted = outcome not in ("UNAUTHENTICATED", "PERMISSION_DENIED")
        logger.log(
            logging.INFO if outcome == "OK" else logging.WARNING,
            "%s %s by %s: %s",
            *(self._name, json.dumps(request), json.dumps(author), outcome),
            extra={"fields": fields, "is_audit": is_admitted},
        )


def peer(context: Grpc) -> str:
    """Return the caller's address, without gRPC's scheme and escapes."""
    return context.peer().partition(":")[2].replace("%5B", "[").replace("%5D", "]")


def _check_string_lengths(message: Message) -> None:
    for field, value in message.ListFields():
        if isinstance(value, Message):
            _check_string_lengths(value)
        elif isinstance(value, str) and len(value) > _MAX_TEXT:
            raise RpcError(
                "INVALID_ARGUMENT", f"{field.name} is over the limit of {_MAX_TEXT} characters"
            )


def _for_audit_log(request: Message) -> dict[str, Any]:
    """Return a request's fields as a dict for the audit log.

    A prompt's tokens and hashes are replaced by their counts. Of its other fields, only the request
    id, model, namespace and tenant are logged.
    """
    logged: dict[str, Any] = {}
    for field, value in request.ListFields():
        if isinstance(value, pb.Prompt):
            summary = {name: getattr(value, name) for name in _LOGGED_PROMPT_FIELDS}
            summary |= {"num_tokens": len(value.token_ids), "num_hashes": len(value.block_hashes)}
            value = {name: part for name, part in summary.items() if part}
        elif isinstance(value, Message):
            try:
                value = MessageToDict(value, preserving_proto_field_name=True)
            except (SerializeToJsonError, ValueError):
                raise RpcError(
                    "INVALID_ARGUMENT", f"{field.name} has a value that is out of range"
                ) from None
        logged[field.name] = value
    return logged


async def _abort(context: Grpc, rpc_error: RpcError) -> NoReturn:
    text = str(rpc_error).encode()[:_MAX_ERROR_BYTES].decode(errors="ignore")
    await context.abort(grpc.StatusCode[rpc_error.code], text)
