"""gRPC's standard health and reflection services.

gRPC's own packages for them require its newest grpcio and protobuf, so installing them would
upgrade vLLM's. The messages live in a pool of their own, clear of those packages' copies.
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
_WATCH_S = 0.1

_POOL = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(pb.DESCRIPTOR.serialized_pb)
_STANDARD = Path(__file__).with_name("standard.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_STANDARD).file:
    _POOL.AddSerializedFile(_file.SerializeToString())


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))


_Check = _message("grpc.health.v1.HealthCheckRequest")
_Status = _message("grpc.health.v1.HealthCheckResponse")
_Question, _Answer = _message("reflection.Question"), _message("reflection.Answer")


async def _decode(kind: Any, message: bytes, context: Any) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a message of this service")


def health_handler(is_leading: Callable[[], bool]) -> grpc.GenericRpcHandler:
    """The server as a whole is SERVING while it runs, and kvpool's service while it leads."""

    def status_of(service: str) -> Any:
        if service not in ("", SERVICE):
            return _Status(status="SERVICE_UNKNOWN")
        return _Status(status="NOT_SERVING" if service and not is_leading() else "SERVING")

    async def check(message: bytes, context: Any) -> Any:
        request = await _decode(_Check, message, context)
        answer = status_of(request.service)
        if answer.status == _Status.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"ask about '' or '{SERVICE}'")
        return answer

    async def watch(message: bytes, context: Any) -> AsyncIterator[Any]:
        request, said = await _decode(_Check, message, context), None
        while True:  # A lease runs out by the clock, with no event to wait for.
            if (answer := status_of(request.service)) != said:
                yield (said := answer)
            await asyncio.sleep(_WATCH_S)

    methods = {
        "Check": grpc.unary_unary_rpc_method_handler(check, None, _Status.SerializeToString),
        "Watch": grpc.unary_stream_rpc_method_handler(watch, None, _Status.SerializeToString),
    }
    return grpc.method_handlers_generic_handler(_HEALTH, methods)


def reflection_handlers() -> list[grpc.GenericRpcHandler]:
    async def reflect(messages: AsyncIterator[bytes], context: Any) -> AsyncIterator[Any]:
        async for message in messages:
            question = await _decode(_Question, message, context)
            yield _Answer(host=question.host, question=question, **_look_up(question))

    handler = grpc.stream_stream_rpc_method_handler(reflect, None, _Answer.SerializeToString)
    methods = {"ServerReflectionInfo": handler}
    return [
        grpc.method_handlers_generic_handler(f"grpc.reflection.{v}.ServerReflection", methods)
        for v in ("v1", "v1alpha")
    ]


def _look_up(question: Any) -> dict[str, Any]:
    if question.HasField("list_services"):
        return {"services": {"services": [{"name": _HEALTH}, {"name": SERVICE}]}}
    symbol = question.file_containing_symbol
    # protobuf finds no method by its name, but does find its service.
    service = symbol.rpartition(".")[0]
    try:
        if service in (_HEALTH, SERVICE):
            file = _POOL.FindMethodByName(symbol).containing_service.file
        elif symbol:
            file = _POOL.FindFileContainingSymbol(symbol)
        else:
            file = _POOL.FindFileByName(question.file_by_filename)
    except KeyError:
        return {"error": {"code": grpc.StatusCode.NOT_FOUND.value[0], "message": "not found"}}
    return {"files": {"descriptors": [file.serialized_pb]}}
