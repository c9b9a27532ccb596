"""The gRPC shell: it decodes messages, calls the core, and maps errors to status codes."""

import asyncio
import contextlib
import itertools
import json
import time
import weakref
from collections.abc import Awaitable, Callable, Collection
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server import checks
from kvpool_server.master.api.access import NotAdmin, check_admin
from kvpool_server.master.cluster.nodes import TICK_S
from kvpool_server.master.cluster.sessions import SegmentSession
from kvpool_server.master.leader.term import LeaderTerm, NotLeader
from kvpool_server.master.observe.scores import score

Context = Any
Handler = Callable[[LeaderTerm, Any, Context], Awaitable[bytes | None]]

_CODES = {
    checks.BadRequest: grpc.StatusCode.INVALID_ARGUMENT,
    ConfigError: grpc.StatusCode.INVALID_ARGUMENT,
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    checks.VersionMismatch: grpc.StatusCode.FAILED_PRECONDITION,
    checks.NotFound: grpc.StatusCode.NOT_FOUND,
    NotAdmin: grpc.StatusCode.PERMISSION_DENIED,
    NotLeader: grpc.StatusCode.UNAVAILABLE,
}
_DETAILS = {DecodeError: "not a message of kvpool.proto", NotLeader: "that master is on standby"}


class Service:
    def __init__(
        self,
        office: Callable[[], LeaderTerm],
        outrank: Callable[[int], None],
        admins: Collection[str],
    ) -> None:
        self._office, self._outrank, self._admins = office, outrank, admins
        self._streams = itertools.count(1)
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
            "Purge": unary(self._guard(self._purge)),
            "Drain": unary(self._guard(self._drain)),
            "Pause": unary(self._guard(self._pause)),
            "Explain": unary(self._guard(self._explain)),
            "GetDumpReport": unary(self._guard(self._get_dump_report)),
            "Score": unary(self._guard(self._score)),
            "Watch": unary(self._guard(self._watch)),
            "Status": unary(self._guard(self._status)),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _guard(self, handle: Handler) -> Callable[[Any, Context], Awaitable[bytes | None]]:
        async def guarded(request: Any, context: Context) -> bytes | None:
            office = self._office()
            try:
                office.check()
                return await handle(office, request, context)
            except tuple(_CODES) as error:
                kind = next(kind for kind in _CODES if isinstance(error, kind))
                details = _DETAILS.get(kind, str(error))
            office.stats.bad_requests += kind not in (NotLeader, checks.NotFound)
            await context.abort(_CODES[kind], details)
            return None

        return guarded

    async def _hello(self, office: LeaderTerm, message: bytes, _: Context) -> bytes:
        return office.core.hello(pb.HelloRequest.FromString(message)).SerializeToString()

    async def _exchange(self, office: LeaderTerm, _: object, context: Context) -> None:
        core, stream = office.core, next(self._streams)
        try:
            while (message := await context.read()) is not grpc.aio.EOF:
                started = time.perf_counter()
                batch = pb.RequestBatch.FromString(message)
                kinds = {str(request.WhichOneof("operation")) for request in batch.requests}
                while "reserve" in kinds and office.core.is_settling:
                    await asyncio.sleep(0.01)
                office.check()
                reply = core.exchange(batch, stream).SerializeToString()
                for report in batch.dump_reports:
                    if event := self._reported.pop(report.request_id, None):
                        event.set()
                operation = kinds.pop() if len(kinds) == 1 else "mixed"
                office.stats.request_seconds[operation].add(time.perf_counter() - started)
                if operation not in ("lookup", "reserve"):
                    office.stir()
                await context.write(reply)
        finally:
            core.table.abandon_writer(stream)

    async def _report(self, office: LeaderTerm, message: bytes, _: Context) -> bytes:
        rows = pb.ReportRequest.FromString(message).traffic
        for traffic in rows:
            checks.check_traffic(traffic)
        for traffic in rows:
            office.stats.add_traffic(traffic)
        return b""

    async def _lend(self, office: LeaderTerm, _: object, context: Context) -> None:
        if (message := await context.read()) is grpc.aio.EOF:
            return
        greeting = pb.LendRequest.FromString(message)
        checks.check_version(greeting.protocol_version)
        checks.check_term(greeting.term)
        self._outrank(greeting.term)
        office.check()
        lender = office.core.lenders.greet(greeting)
        halves = [asyncio.create_task(half(office, lender, context)) for half in (_hear, _order)]
        try:
            ended = (await asyncio.wait(halves, return_when=asyncio.FIRST_COMPLETED))[0]
        finally:
            office.core.nodes.remove(lender.member)
            office.stir()
            for half in halves:
                half.cancel()
                half.add_done_callback(lambda task: task.cancelled() or task.exception())
        with contextlib.suppress(grpc.aio.BaseError):  # The node hung up.
            ended.pop().result()

    async def _purge(self, office: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        number = office.core.purge(pb.PurgeRequest.FromString(message), time.time_ns())
        return (await office.purge(number)).SerializeToString()

    async def _drain(self, office: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        await office.wait_for_nodes()
        office.stir()
        return office.core.drains.ask(pb.DrainRequest.FromString(message)).SerializeToString()

    async def _pause(self, office: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        await office.wait_for_nodes()
        reply = office.core.pauses.ask(pb.PauseRequest.FromString(message), time.time_ns())
        office.work()  # So that the nodes hear of it as soon as the caller.
        return reply.SerializeToString()

    async def _explain(self, office: LeaderTerm, message: bytes, _: Context) -> bytes:
        request, core = pb.ExplainRequest.FromString(message), office.core
        document = core.misses.explain(request, core.dump_reports.get(request.request_id))
        return pb.ExplainReply(json=json.dumps(document)).SerializeToString()

    async def _get_dump_report(self, office: LeaderTerm, message: bytes, _: Context) -> bytes:
        request, reports = pb.GetDumpReportRequest.FromString(message), office.core.dump_reports
        checks.check_wait(request.wait_ms)

        async def settled() -> None:
            while not reports.is_settled(request.request_id):
                await self._reported.setdefault(request.request_id, asyncio.Event()).wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(settled(), request.wait_ms / 1000)
        if not (sequences := reports.get(request.request_id)):
            raise checks.NotFound("no recent request has that id")
        reply, id_ = pb.GetDumpReportReply(sequences=sequences), sequences[-1].namespace_id
        if fields := office.core.namespaces.fields.get(id_):
            reply.namespace.CopyFrom(pb.Namespace(id=id_, fields=fields))
        return reply.SerializeToString()

    async def _score(self, office: LeaderTerm, message: bytes, _: Context) -> bytes:
        request, core = pb.ScoreRequest.FromString(message), office.core
        return score(core.table, core.nodes, core.pauses, request).SerializeToString()

    async def _watch(self, office: LeaderTerm, message: bytes, _: Context) -> bytes:
        request = pb.WatchRequest.FromString(message)
        now_s = asyncio.get_running_loop().time
        deadline = now_s() + request.wait_ms / 1000
        while True:
            changes, rest = office.core.changes.read(request, office.core.is_rebuilding)
            left_s = deadline - now_s()
            if changes or rest.resynchronise or left_s <= 0:
                return changes + rest.SerializeToString()
            request.cursor = rest.cursor
            await asyncio.sleep(0 if rest.has_more else min(left_s, TICK_S))
            office.check()

    async def _status(self, office: LeaderTerm, _: bytes, __: Context) -> bytes:
        return pb.StatusReply(json=json.dumps(office.document())).SerializeToString()


async def _hear(office: LeaderTerm, lender: SegmentSession, context: Context) -> None:
    while (message := await context.read()) is not grpc.aio.EOF:
        office.check()
        request = pb.LendRequest.FromString(message)
        office.core.lenders.receive(lender, request)
        if request.finished_copies and lender.member.node.is_disk:  # It is idle until its next.
            office.work()
        if message:
            office.stir()


async def _order(office: LeaderTerm, lender: SegmentSession, context: Context) -> None:
    while orders := await office.next_orders(lender):
        await context.write(orders.SerializeToString())
