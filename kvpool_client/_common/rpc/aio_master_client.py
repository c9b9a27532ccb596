"""A client of the master for asyncio programs, with the calls that the router needs.

It is built on grpc.aio, so a call that waits does not occupy a thread.
"""

import functools
import time
from typing import Any

import grpc
from google.protobuf.message import Message

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.config.tls import Tls
from kvpool_client._common.protocol.constants import PROTOCOL_VERSION
from kvpool_client._common.rpc.failover import MasterRotation, RetryBudget, raise_if_refused
from kvpool_client._common.rpc.master_client import UnaryMethod, open_aio_channel
from kvpool_client._common.rpc.streams import StreamEnded
from kvpool_client._common.system.address import Address
from kvpool_client._common.system.malloc import keep_freed_pages
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._proto.kvpool_pb2_grpc import MasterStub


class _AioConnection:
    """A grpc.aio channel to one master. It is thrown away at its first failure."""

    def __init__(self, address: Address, tls: Tls) -> None:
        self.address = address
        self.has_answered = False
        self._channel = open_aio_channel(address, tls)
        self._stub = MasterStub(self._channel)
        self._is_closed = False

    async def call(self, method: UnaryMethod, request: Message, deadline: float) -> Any:
        if self._is_closed:
            raise StreamEnded(grpc.StatusCode.UNAVAILABLE, "the connection was closed")
        call = method(self._stub)(request, timeout=deadline - time.monotonic())
        try:
            # Wait for the status first. If another task closes the channel, `await call` raises
            # CancelledError, as if this task had been cancelled.
            code = await call.code()
            if code != grpc.StatusCode.OK:
                raise StreamEnded(code, await call.details())
            return await call
        finally:
            call.cancel()  # It is still open only if this task was cancelled.

    async def close(self) -> None:
        self._is_closed = True
        await self._channel.close()


class AioMasterClient:
    """A client for one event loop, with the same timeouts, failover and errors as MasterClient."""

    def __init__(self, settings: Settings) -> None:
        keep_freed_pages()
        self._settings = settings
        connect = functools.partial(_AioConnection, tls=settings.tls)
        self._masters = MasterRotation[_AioConnection](settings.masters(), connect)

    async def score(self, request: pb.ScoreRequest) -> pb.ScoreReply:
        reply: pb.ScoreReply = await self._call(lambda stub: stub.Score, request)
        return reply

    async def get_dump_report(self, request: pb.GetDumpReportRequest) -> pb.GetDumpReportReply:
        reply: pb.GetDumpReportReply = await self._call(
            lambda stub: stub.GetDumpReport, request, request.wait_ms / 1000
        )
        return reply

    async def close(self) -> None:
        if connection := self._masters.shut_down():
            await connection.close()

    async def _call(self, method: UnaryMethod, request: Message, wait_s: float = 0.0) -> Any:
        """`wait_s` is time that the master may take on purpose, which is added to the timeout."""
        budget = RetryBudget(self._settings, self._masters, time.monotonic)
        while True:
            connection = self._masters.get_or_connect()
            try:
                if not connection.has_answered:
                    hello = pb.HelloRequest(protocol_version=PROTOCOL_VERSION)
                    await connection.call(lambda stub: stub.Hello, hello, budget.hello_deadline())
                    connection.has_answered = True
                return await connection.call(method, request, budget.deadline + wait_s)
            except grpc.RpcError as error:
                raise_if_refused(error)
                if self._masters.move_past(connection):
                    await connection.close()
                budget.record_failure(connection.address, error, connection.has_answered)
