"""gRPC's standard health and reflection services.

gRPC's own packages for them require its newest grpcio and protobuf, so installing them would
upgrade vLLM's. The messages live in a descriptor pool of their own, so that they do not clash with
those packages' copies.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._proto import kvpool_pb2 as pb

_HEALTH = "grpc.health.v1.Health"
_POLL_S = 0.1

_DESCRIPTORS = descriptor_pool.DescriptorPool()
_DESCRIPTORS.AddSerializedFile(pb.DESCRIPTOR.serialized_pb)
# The compiled descriptors of the two services' messages.
_STANDARD = Path(__file__).with_name("standard.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_STANDARD).file:
    _DESCRIPTORS.AddSerializedFile(_file.SerializeToString())


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_DESCRIPTORS.FindMessageTypeByName(name))


_HealthRequest = _message_class("grpc.health.v1.HealthCheckRequest")
_HealthResponse = _message_class("grpc.health.v1.HealthCheckResponse")
_ReflectionRequest = _message_class("reflection.Question")
_ReflectionResponse = _message_class("reflection.Answer")


async def _decode(message_class: Any, message: bytes, context: Any) -> Any:
    try:
        return message_class.FromString(message)
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a message of this service")


def health_handler(is_leading: Callable[[], bool]) -> grpc.GenericRpcHandler:
    """The health service. The server is always SERVING, and kvpool's service while it leads."""

    def status_of(service: str) -> Any:
        if service not in ("", SERVICE):
            return _HealthResponse(status="SERVICE_UNKNOWN")
        return _HealthResponse(status="NOT_SERVING" if service and not is_leading() else "SERVING")

    async def check(message: bytes, context: Any) -> Any:
        request = await _decode(_HealthRequest, message, context)
        answer = status_of(request.service)
        if answer.status == _HealthResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"ask about '' or '{SERVICE}'")
        return answer

    async def watch(message: bytes, context: Any) -> AsyncIterator[Any]:
        request = await _decode(_HealthRequest, message, context)
        last_sent = None
        while True:  # It polls, since an etcd lease expires by the clock, with no event.
            answer = status_of(request.service)
            if answer != last_sent:
                last_sent = answer
                yield answer
            await asyncio.sleep(_POLL_S)

    methods = {
        "Check": grpc.unary_unary_rpc_method_handler(
            check, None, _HealthResponse.SerializeToString
        ),
        "Watch": grpc.unary_stream_rpc_method_handler(
            watch, None, _HealthResponse.SerializeToString
        ),
    }
    return grpc.method_handlers_generic_handler(_HEALTH, methods)


def reflection_handlers() -> list[grpc.GenericRpcHandler]:
    """The reflection service, in both of its versions, for tools such as grpcurl."""

    async def reflect(messages: AsyncIterator[bytes], context: Any) -> AsyncIterator[Any]:
        async for message in messages:
            question = await _decode(_ReflectionRequest, message, context)
            yield _ReflectionResponse(host=question.host, question=question, **_look_up(question))

    handler = grpc.stream_stream_rpc_method_handler(
        reflect, None, _ReflectionResponse.SerializeToString
    )
    methods = {"ServerReflectionInfo": handler}
    return [
        grpc.method_handlers_generic_handler(f"grpc.reflection.{v}.ServerReflection", methods)
        for v in ("v1", "v1alpha")
    ]


def _look_up(question: Any) -> dict[str, Any]:
    """The fields of the response to one reflection request."""
    if question.HasField("list_services"):
        return {"services": {"services": [{"name": _HEALTH}, {"name": SERVICE}]}}
    symbol = question.file_containing_symbol
    # protobuf finds no method by its name, but does find its service.
    service = symbol.rpartition(".")[0]
    try:
        if service in (_HEALTH, SERVICE):
            file = _DESCRIPTORS.FindMethodByName(symbol).containing_service.file
        elif symbol:
            file = _DESCRIPTORS.FindFileContainingSymbol(symbol)
        else:
            file = _DESCRIPTORS.FindFileByName(question.file_by_filename)
    except KeyError:
        return {"error": {"code": grpc.StatusCode.NOT_FOUND.value[0], "message": "not found"}}
    return {"files": {"descriptors": [file.serialized_pb]}}
