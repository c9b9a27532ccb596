"""The router's calls to the master, and its check of whether the pool is up."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import TypeVar

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._common.rpc.aio_master_client import AioMasterClient
from kvpool_client._proto import kvpool_pb2 as pb

logger = logging.getLogger(__name__)

T = TypeVar("T")

_HEALTH_INTERVAL_S = 0.5
_REPORT_WAIT_S = 5.0
# The master serves 1,024 calls at a time on a connection. Calls that wait are kept well below
# that, so that a score never queues behind them.
_MAX_WAITING_CALLS = 256


class PoolClient:
    """The pool as the router uses it. A call that fails or times out returns None."""

    def __init__(self, settings: Settings) -> None:
        self.is_up = True
        self._master = AioMasterClient(settings)
        self._timeout_s = settings.timeout_s
        self._waiting_calls = asyncio.Semaphore(_MAX_WAITING_CALLS)
        self._last_error = ""

    async def score(self, request: pb.ScoreRequest) -> pb.ScoreReply | None:
        return await self._none_on_error(
            asyncio.wait_for(self._master.score(request), self._timeout_s)
        )

    async def dump_report(self, response_id: str) -> pb.GetDumpReportReply | None:
        """Return a request's dump report once its saves have ended, or as it is after a while."""
        if not self.is_up or not response_id.isprintable():  # Protobuf takes only valid text.
            return None
        ids = [response_id]
        if response_id.startswith("resp_"):
            # vLLM numbers the generations of a response, and an older connector reports that id.
            ids.append(f"{response_id}_0")
        asking = [asyncio.create_task(self._report_or_none(id_)) for id_ in ids]
        try:
            for answer in asyncio.as_completed(asking):
                if report := await answer:
                    return report
            return None
        finally:
            for task in asking:
                task.cancel()

    async def monitor_health(self) -> None:
        """Keep `is_up` current, until cancelled."""
        while True:
            is_up = await self.score(pb.ScoreRequest()) is not None
            if is_up and not self.is_up:
                logger.info("the pool is back")
            elif self.is_up and not is_up:
                logger.warning("routing by load alone: %s", self._last_error)
            self.is_up = is_up
            await asyncio.sleep(_HEALTH_INTERVAL_S)

    async def close(self) -> None:
        await self._master.close()

    async def _report_or_none(self, response_id: str) -> pb.GetDumpReportReply | None:
        # This limit also covers the time spent in the queue for `_waiting_calls`.
        limit_s = _REPORT_WAIT_S + self._timeout_s
        return await self._none_on_error(asyncio.wait_for(self._get_report(response_id), limit_s))

    async def _get_report(self, response_id: str) -> pb.GetDumpReportReply:
        request = pb.GetDumpReportRequest(request_id=response_id, wait_ms=int(1e3 * _REPORT_WAIT_S))
        async with self._waiting_calls:
            return await self._master.get_dump_report(request)

    async def _none_on_error(self, call: Awaitable[T]) -> T | None:
        try:
            return await call
        except (PoolUnavailable, ConfigError, KeyError, asyncio.TimeoutError) as error:
            self._last_error = str(error) or "the master is slow"
            return None
