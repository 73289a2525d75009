"""Calls the admin API, and returns its responses as the plain values that `--json` prints."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from ascend_store.cli.options import Json, TargetOptions
from ascend_store.client import AdminError, Client
from ascend_store.core.errors import SettingsError
from ascend_store.settings import load_settings
from ascend_store.v1 import admin_pb2 as pb

_PAGE_SIZE = 1000


class Remote:
    """A connection to the admin API of the node that `TargetOptions` names."""

    def __init__(self, target: TargetOptions, timeout_s: float = 60) -> None:
        if not target.address:
            folder = load_settings({"dir": target.folder, "config": target.config}).dir
            self._client = Client(dir=folder, timeout_s=timeout_s)
            return
        self._client = Client(
            target.address,
            ca=target.ca,
            cert=target.cert,
            key=target.key,
            token=None if target.token_file else os.environ.get("ASCEND_STORE_TOKEN") or None,
            token_file=target.token_file,
            insecure=target.insecure,
            timeout_s=timeout_s,
        )

    def call(self, rpc: str, **fields: Any) -> Json:
        """Call the RPC named `rpc` with these request fields, and return its response."""
        return _require_named_node(plain(self._client.call(_request(rpc, fields))), fields)

    def collect(self, rpc: str, entries: str, limit: int = 0, **fields: Any) -> Json:
        """Call a paginated RPC, and return one response with all its lists of `entries` joined.

        A `limit` of 0 means all entries. `more` in the result is true if the limit cut the list.
        """
        request = _request(rpc, fields | {"page_size": min(limit or _PAGE_SIZE, _PAGE_SIZE)})
        joined: Json = {}
        for page in map(plain, self._client.pages(request)):
            has_more = bool(page.pop("next_page_token"))
            if joined:
                joined[entries] += page[entries]
                for node in page.get("unreached", ()):
                    if node not in joined["unreached"]:
                        joined["unreached"].append(node)
            joined = joined or page
            joined["more"] = has_more or 0 < limit < len(joined[entries])
            if 0 < limit <= len(joined[entries]):
                del joined[entries][limit:]
                break
        return _require_named_node(joined, fields)

    def watch(self, **fields: Any) -> Iterator[Json]:
        """Yield each batch of a node's page events, until the caller stops."""
        return map(plain, self._client.watch_events(**fields))

    def trace(self, node: str, stream_id: str, after: int) -> pb.TraceRequestsResponse:
        """Call `TraceRequests`, and return the steps of a node's trace that follow step number
        `after`.

        The response stays a protobuf message, since it has too many steps to convert to JSON
        values.
        """
        fields = {"node": node, "stream_id": stream_id, "after_sequence": after}
        response: pb.TraceRequestsResponse = self._client.call(_request("TraceRequests", fields))
        return response

    def close(self) -> None:
        self._client.close()


def _require_named_node(answer: Json, fields: Json) -> Json:
    """Return the response `answer`, or raise `AdminError` if the request's `fields` name one node
    and that node was not reached.

    Without this check, the empty response would suggest that the node had answered and had nothing
    to report.
    """
    for each in answer.get("unreached", ()):
        if each["node"] and each["node"] == fields.get("node"):
            raise AdminError(f"node {each['node']} was not reached: {each['error']}")
    return answer


def _request(rpc: str, fields: Json) -> Any:
    try:
        return getattr(pb, f"{rpc}Request")(**fields)
    except ValueError as error:  # a number out of range, or an argument that is not UTF-8
        raise SettingsError(f"a value cannot be sent: {error}") from None


def plain(message: Message) -> Json:
    """Convert a message to JSON values, with numbers as numbers and hashes in hex.

    Protobuf's own JSON has 64-bit numbers as strings, and bytes in base64.
    """
    return {
        field.name: _plain(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _plain(field: FieldDescriptor | Any, value: Any) -> Any:
    match value:
        case Timestamp():
            return value.ToJsonString()
        case Duration():
            return value.ToNanoseconds() / 1e9
        case Message():
            return plain(value)
        case bytes():
            return value.hex()
        case str():
            return value
        case Mapping():
            return {key: _plain(field, value[key]) for key in sorted(value)}
        case Sequence():
            return [_plain(field, each) for each in value]
    if field.enum_type and value in field.enum_type.values_by_number:
        name = field.enum_type.values_by_number[value].name
        return name.partition("_")[2].lower() if value else ""
    return value
