"""gRPC's standard reflection service, by which a client such as grpcurl learns the API."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

import grpc
from google.protobuf.descriptor import FileDescriptor

from ascend_store.v1 import admin_pb2, health_pb2
from ascend_store.v1 import reflection_pb2 as pb

_SERVED = (admin_pb2.DESCRIPTOR, health_pb2.DESCRIPTOR, pb.DESCRIPTOR)
_VERSIONS = ("v1", "v1alpha")
"""The versions of gRPC's reflection service that are served. `v1alpha` is included because many
clients know no other. Both have the same messages, so one implementation serves them.
"""


def handlers() -> list[grpc.GenericRpcHandler]:
    """Return a gRPC handler for each version of the reflection service."""
    codec = pb.ServerReflectionRequest.FromString, pb.ServerReflectionResponse.SerializeToString
    methods = {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(_answer, *codec)}
    return [
        grpc.method_handlers_generic_handler(f"grpc.reflection.{version}.ServerReflection", methods)
        for version in _VERSIONS
    ]


async def _answer(
    requests: AsyncIterator[pb.ServerReflectionRequest], _: object
) -> AsyncIterator[pb.ServerReflectionResponse]:
    async for request in requests:
        response = pb.ServerReflectionResponse(original_request=request)
        if request.HasField("list_services"):
            for file in _SERVED:
                for service in file.services_by_name.values():
                    response.list_services_response.service.add(name=service.full_name)
        elif found := _find(request):
            files = dict.fromkeys(each.serialized_pb for each in _with_imports(found))
            response.file_descriptor_response.file_descriptor_proto.extend(files)
        else:
            response.error_response.error_code = grpc.StatusCode.NOT_FOUND.value[0]
            response.error_response.error_message = "no such file, symbol or extension"
        yield response


def _find(request: pb.ServerReflectionRequest) -> FileDescriptor | None:
    pool, symbol = pb.DESCRIPTOR.pool, request.file_containing_symbol
    for find, name in (
        (pool.FindFileByName, request.file_by_filename),
        (pool.FindFileContainingSymbol, symbol),
        (lambda name: pool.FindMethodByName(name).containing_service.file, symbol),
    ):
        with suppress(KeyError):
            file: FileDescriptor = find(name)
            return file
    return None


def _with_imports(file: FileDescriptor) -> Iterator[FileDescriptor]:
    yield file
    for imported in file.dependencies:
        yield from _with_imports(imported)
