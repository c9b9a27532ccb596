"""The master's gRPC service: it decodes messages, calls the core, and maps errors to statuses."""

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
from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master import checks
from kvpool_server.master.api.access import NotAdmin, check_admin, peer_host
from kvpool_server.master.api.batch_call import BatchCall
from kvpool_server.master.api.decoding import decode
from kvpool_server.master.api.listing import Listing
from kvpool_server.master.cluster.segments import TICK_S
from kvpool_server.master.cluster.sessions import SegmentSession
from kvpool_server.master.control.pins import PendingReply
from kvpool_server.master.leader.term import LeaderTerm, NotLeader
from kvpool_server.master.observe.explain import explain
from kvpool_server.master.observe.scores import score
from kvpool_server.validation import BadRequest

Context = Any  # A grpc.aio.ServicerContext.
_Method = Callable[[LeaderTerm, Any, Context], Awaitable[bytes | None]]

_SERVICE = pb.DESCRIPTOR.services_by_name["Master"]
# By whether the client streams, and whether the server does.
_HANDLER_FACTORIES = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
_STATUS_CODES = {
    BadRequest: grpc.StatusCode.INVALID_ARGUMENT,
    ConfigError: grpc.StatusCode.INVALID_ARGUMENT,
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    checks.VersionMismatch: grpc.StatusCode.FAILED_PRECONDITION,
    checks.NotFound: grpc.StatusCode.NOT_FOUND,
    NotAdmin: grpc.StatusCode.PERMISSION_DENIED,
    NotLeader: grpc.StatusCode.UNAVAILABLE,
}
_DETAILS = {DecodeError: "not a message of kvpool.proto", NotLeader: "that master is on standby"}


class MasterService:
    """The `Master` service of kvpool.proto, with one method for each RPC, under the RPC's name.

    Each method gets the term in which its call began. It takes and returns serialised messages:
    were gRPC to decode them, as it does for a generated servicer, a message that does not decode
    could not be refused with INVALID_ARGUMENT.

    Clients' calls take turns in the term's SheddingQueue. Those of segments and admins do not.
    """

    def __init__(
        self,
        current_term: Callable[[], LeaderTerm],
        observe_term: Callable[[int], None],
        admins: Collection[str],
    ) -> None:
        """`observe_term` is told the highest term number that each connecting node has seen."""
        self._current_term = current_term
        self._observe_term = observe_term
        self._admins = admins
        self._listing_lock = asyncio.Lock()
        self._stream_ids = itertools.count(1)
        # By request id. An event exists for as long as a GetDumpReport call waits on it.
        self._dump_report_arrived = weakref.WeakValueDictionary[str, asyncio.Event]()

    def handler(self) -> grpc.GenericRpcHandler:
        """The handler for a gRPC server. It fails if kvpool.proto has an RPC that this lacks."""
        handlers = {}
        for rpc in _SERVICE.methods:
            make_handler = _HANDLER_FACTORIES[rpc.client_streaming, rpc.server_streaming]
            handlers[rpc.name] = make_handler(self._wrap(getattr(self, rpc.name)))
        return grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)

    def _wrap(self, method: _Method) -> Callable[[Any, Context], Awaitable[bytes | None]]:
        """Run a method only while this master leads, and turn its errors into statuses."""

        async def wrapper(request: Any, context: Context) -> bytes | None:
            term = self._current_term()
            try:
                term.check_held()
                return await method(term, request, context)
            except tuple(_STATUS_CODES) as error:
                kind = next(kind for kind in _STATUS_CODES if isinstance(error, kind))
                details = _DETAILS.get(kind, str(error))
            if kind not in (NotLeader, checks.NotFound):
                term.status.bad_requests += 1
            await context.abort(_STATUS_CODES[kind], details)
            return None

        return wrapper

    async def Hello(self, term: LeaderTerm, message: bytes, _: Context) -> bytes:
        def answer(is_shed: bool) -> bytes:
            return term.core.hello(decode(pb.HelloRequest, message)).SerializeToString()

        return await term.calls.run(answer, len(message))

    async def Exchange(self, term: LeaderTerm, _: object, context: Context) -> None:
        stream_id = next(self._stream_ids)
        try:
            while (message := await context.read()) is not grpc.aio.EOF:
                if term.core.delays_reserves and _has_reserve(message):
                    while term.core.delays_reserves:
                        await asyncio.sleep(0.01)
                call = BatchCall(term, message, stream_id, self._on_dump_report)
                await context.write(await term.calls.run(call.step, len(message)))
        finally:
            term.core.table.abandon_writer(stream_id)

    def _on_dump_report(self, request_id: str) -> None:
        if arrived := self._dump_report_arrived.pop(request_id, None):
            arrived.set()

    async def Report(self, term: LeaderTerm, message: bytes, context: Context) -> bytes:
        def answer(is_shed: bool) -> bytes:
            report = decode(pb.ReportRequest, message)
            checks.check_report(report)
            for traffic in report.traffic:
                term.status.add_traffic(traffic)
            term.core.doubts.on_report(report, host)
            return b""

        host = peer_host(context)
        return await term.calls.run(answer, len(message))

    async def Lend(self, term: LeaderTerm, _: object, context: Context) -> None:
        if (message := await context.read()) is grpc.aio.EOF:
            return
        first = decode(pb.LendRequest, message)
        checks.check_version(first.protocol_version)
        checks.check_term(first.term)
        self._observe_term(first.term)
        term.check_held()
        session = term.core.sessions.open(first)
        tasks = [
            asyncio.create_task(_receive_messages(term, session, context)),
            asyncio.create_task(_send_orders(term, session, context)),
        ]

        def remove_segment(cause: str = "its connection ended") -> None:
            # When the master itself stops, every stream ends, and no segment is at fault.
            term.core.segments.remove(session.segment, None if term.has_ended else cause)
            term.notify()

        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if tasks[0] in ended:
                if isinstance(tasks[0].exception(), BadRequest):
                    remove_segment("it sent a bad message")
                else:
                    remove_segment()
                # gRPC never sends a status that follows a cancelled write, so let the write end.
                await asyncio.wait(tasks, timeout=1)
        finally:
            remove_segment()
            for task in tasks:
                task.cancel()
                task.add_done_callback(_ignore_exception)
        with contextlib.suppress(grpc.aio.BaseError):  # The node closed the connection.
            ended.pop().result()

    async def Purge(self, term: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        request = decode(pb.PurgeRequest, message)
        if request.HasField("selector"):
            await term.wait_for_inventories()  # So that it can count what it cannot search.
        number = term.core.purge(request, time.time_ns())
        return (await term.wait_for_purge(number)).SerializeToString()

    async def Pin(self, term: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        await term.wait_for_inventories()
        return await _await_reply(term, term.core.pins.pin(decode(pb.PinRequest, message)))

    async def Prefetch(self, term: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        await term.wait_for_inventories()
        request = decode(pb.PrefetchRequest, message)
        return await _await_reply(term, term.core.pins.prefetch(request))

    async def SetQuota(self, term: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        await term.wait_for_segments()
        quota = term.core.quotas.apply(decode(pb.SetQuotaRequest, message))
        term.dispatch_now()  # So that the segments learn of it as soon as the caller does.
        return quota.SerializeToString()

    async def List(self, term: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        async with self._listing_lock:
            listing = Listing(term.core, decode(pb.ListRequest, message))
            while not listing.step():
                await asyncio.sleep(0.001)  # Clients' calls run between the steps.
                term.check_held()
        return pb.ListReply(json=json.dumps(listing.document())).SerializeToString()

    async def Capture(self, term: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        return term.core.call_log.read(decode(pb.CaptureRequest, message).cursor)

    async def Drain(self, term: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        await term.wait_for_segments()
        term.notify()
        return term.core.drains.apply(decode(pb.DrainRequest, message)).SerializeToString()

    async def Forget(self, term: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        await term.wait_for_segments()
        return term.core.forget(decode(pb.ForgetRequest, message)).SerializeToString()

    async def Pause(self, term: LeaderTerm, message: bytes, context: Context) -> bytes:
        check_admin(context, self._admins)
        await term.wait_for_segments()
        reply = term.core.pauses.apply(decode(pb.PauseRequest, message), time.time_ns())
        term.dispatch_now()  # So that the segments learn of the pause as soon as the caller does.
        return reply.SerializeToString()

    async def Explain(self, term: LeaderTerm, message: bytes, _: Context) -> bytes:
        def answer(is_shed: bool) -> bytes:
            request = decode(pb.ExplainRequest, message)
            document = explain(request, term.core.misses, term.core.dump_reports)
            return pb.ExplainReply(json=json.dumps(document)).SerializeToString()

        return await term.calls.run(answer, len(message))

    async def GetDumpReport(self, term: LeaderTerm, message: bytes, _: Context) -> bytes:
        request = decode(pb.GetDumpReportRequest, message)
        checks.check_wait(request.wait_ms)
        reports = term.core.dump_reports

        async def wait_until_final() -> None:
            while not reports.is_final(request.request_id):
                arrived = self._dump_report_arrived.setdefault(request.request_id, asyncio.Event())
                await arrived.wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait_until_final(), request.wait_ms / 1000)
        if not (sequences := reports.get(request.request_id)):
            raise checks.NotFound("no recent request has that id")
        reply = pb.GetDumpReportReply(sequences=sequences)
        namespace_id = NamespaceId(sequences[-1].namespace_id)
        if fields := term.core.namespaces.fields.get(namespace_id):
            reply.namespace.CopyFrom(pb.Namespace(id=namespace_id, fields=fields))
        return reply.SerializeToString()

    async def Score(self, term: LeaderTerm, message: bytes, _: Context) -> bytes:
        def answer(is_shed: bool) -> bytes:
            core, request = term.core, decode(pb.ScoreRequest, message)
            reply = score(core.table, core.segments, core.pauses, request, is_shed)
            return reply.SerializeToString()

        return await term.calls.run(answer, len(message))

    async def Watch(self, term: LeaderTerm, message: bytes, _: Context) -> bytes:
        request = decode(pb.WatchRequest, message)
        now_s = asyncio.get_running_loop().time
        deadline_s = now_s() + request.wait_ms / 1000
        while True:
            changes, rest = term.core.changes.read(request, term.core.is_rebuilding)
            left_s = deadline_s - now_s()
            if changes or rest.resynchronise or left_s <= 0:
                return changes + rest.SerializeToString()
            request.cursor = rest.cursor
            await asyncio.sleep(0 if rest.has_more else min(left_s, TICK_S))
            term.check_held()

    async def Status(self, term: LeaderTerm, _: bytes, __: Context) -> bytes:
        def answer(is_shed: bool) -> bytes:
            return pb.StatusReply(json=json.dumps(term.document())).SerializeToString()

        return await term.calls.run(answer, 0)


async def _await_reply(term: LeaderTerm, pending: PendingReply) -> bytes:
    while (reply := pending()) is None:
        await term.wait_until(lambda: pending() is not None)
    term.core.sessions.flush_logs()  # So that the segments learn of it as soon as the caller does.
    term.dispatch_now()
    return reply.SerializeToString()


def _has_reserve(message: bytes) -> bool:
    return any(request.HasField("reserve") for request in decode(pb.RequestBatch, message).requests)


async def _receive_messages(term: LeaderTerm, session: SegmentSession, context: Context) -> None:
    while (message := await context.read()) is not grpc.aio.EOF:
        term.check_held()
        request = decode(pb.LendRequest, message)
        term.core.sessions.receive(session, request)
        if request.finished_copies and session.segment.is_disk:
            term.dispatch_now()  # The disk is idle until it gets its next copies.
        if message:  # An empty one is only a heartbeat.
            term.notify()
        if session.awaits_answer:
            term.wake(session)


async def _send_orders(term: LeaderTerm, session: SegmentSession, context: Context) -> None:
    while orders := await term.next_orders(session):
        await context.write(orders.SerializeToString())


def _ignore_exception(task: "asyncio.Task[None]") -> None:
    """Retrieve a finished task's exception, so that asyncio does not log it."""
    if not task.cancelled():
        task.exception()
