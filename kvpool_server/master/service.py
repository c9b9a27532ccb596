"""The gRPC shell: it decodes messages, calls the core, and maps errors to status codes."""

import asyncio
import contextlib
import itertools
import json
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from kvpool_client._contract import SERVICE
from kvpool_client._errors import ConfigError
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.checks import BadRequest, VersionMismatch, check_traffic, check_wait
from kvpool_server.master.core import Core
from kvpool_server.master.stats import Stats

Context = Any
Handler = Callable[[Any, Context], Awaitable[bytes | None]]


class Service:
    def __init__(self, core: Core, stats: Stats) -> None:
        self._core, self._stats = core, stats
        self._writers = itertools.count(1)
        # By request id, for as long as a call waits on one.
        self._reported = weakref.WeakValueDictionary[str, asyncio.Event]()

    def handler(self) -> grpc.GenericRpcHandler:
        # Handlers take and give bytes, so that a message which does not decode is theirs to refuse.
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        methods = {
            "Hello": unary(self._guard(self._hello)),
            "Exchange": stream(self._guard(self._exchange)),
            "Report": unary(self._guard(self._report)),
            "Lend": stream(self._guard(self._lend)),
            "GetDumpReport": unary(self._guard(self._get_dump_report)),
            "Status": unary(self._guard(self._status)),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _guard(self, handle: Handler) -> Handler:
        async def guarded(request: Any, context: Context) -> bytes | None:
            try:
                return await handle(request, context)
            except (BadRequest, ConfigError) as error:
                code, details = grpc.StatusCode.INVALID_ARGUMENT, str(error)
            except DecodeError:
                code, details = grpc.StatusCode.INVALID_ARGUMENT, "not a message of kvpool.proto"
            except VersionMismatch as error:
                code, details = grpc.StatusCode.FAILED_PRECONDITION, str(error)
            self._stats.bad_requests += 1
            await context.abort(code, details)
            return None

        return guarded

    async def _hello(self, message: bytes, _: Context) -> bytes:
        return self._core.hello(pb.HelloRequest.FromString(message)).SerializeToString()

    async def _exchange(self, _: object, context: Context) -> None:
        writer = next(self._writers)
        try:
            while (message := await context.read()) is not grpc.aio.EOF:
                started = time.perf_counter()
                batch = pb.RequestBatch.FromString(message)
                reply = self._core.exchange(batch, writer).SerializeToString()
                kinds = {str(request.WhichOneof("operation")) for request in batch.requests}
                for report in batch.dump_reports:
                    if event := self._reported.pop(report.request_id, None):
                        event.set()
                operation = kinds.pop() if len(kinds) == 1 else "mixed"
                self._stats.request_seconds[operation].add(time.perf_counter() - started)
                await context.write(reply)
        finally:
            self._core.table.abandon_writer(writer)

    async def _report(self, message: bytes, _: Context) -> bytes:
        rows = pb.ReportRequest.FromString(message).traffic
        for traffic in rows:
            check_traffic(traffic)
        for traffic in rows:
            self._stats.add_traffic(traffic)
        return b""

    async def _lend(self, _: object, context: Context) -> None:
        if (message := await context.read()) is grpc.aio.EOF:
            return
        nodes = self._core.nodes
        member = self._core.lend(pb.LendRequest.FromString(message))
        try:
            await context.write(b"")
            while await context.read() is not grpc.aio.EOF and nodes.has(member):
                nodes.heard_from(member)
        finally:
            nodes.remove(member)

    async def _get_dump_report(self, message: bytes, context: Context) -> bytes:
        request, reports = pb.GetDumpReportRequest.FromString(message), self._core.dump_reports
        check_wait(request.wait_ms)

        async def settled() -> None:
            while not reports.is_settled(request.request_id):
                await self._reported.setdefault(request.request_id, asyncio.Event()).wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(settled(), request.wait_ms / 1000)
        if not (sequences := reports.get(request.request_id)):
            await context.abort(grpc.StatusCode.NOT_FOUND, "no recent request has that id")
        return pb.GetDumpReportReply(sequences=sequences).SerializeToString()

    async def _status(self, _: bytes, __: Context) -> bytes:
        return pb.StatusReply(json=json.dumps(self._stats.document())).SerializeToString()
