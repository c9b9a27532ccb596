"""The router's calls on the master. None raises, and none waits past its limit."""

import asyncio
import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError, PoolUnavailable
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb

logger = logging.getLogger(__name__)

_CHECK_EVERY_S = 0.5
_REPORT_WAIT_S = 5.0


class Pool:
    def __init__(self, settings: Settings) -> None:
        self._master, self._timeout_s = MasterClient(settings), settings.timeout_s
        # Apart, so that a score never queues behind calls that wait.
        self._scoring, self._waiting = ThreadPoolExecutor(8), ThreadPoolExecutor(256)
        self.is_up, self._fault = True, ""

    async def score(self, request: pb.ScoreRequest) -> pb.ScoreReply | None:
        reply: pb.ScoreReply | None = await self._call(
            self._scoring, self._master.score, request, 0.0
        )
        return reply

    async def report(self, response_id: str) -> pb.GetDumpReportReply | None:
        """Waits a while for the request's saves to settle."""
        if not self.is_up:
            return None
        request = pb.GetDumpReportRequest(request_id=response_id, wait_ms=int(1e3 * _REPORT_WAIT_S))
        reply: pb.GetDumpReportReply | None = await self._call(
            self._waiting, self._master.get_dump_report, request, _REPORT_WAIT_S
        )
        return reply

    async def watch(self) -> None:
        while True:
            is_up = await self.score(pb.ScoreRequest()) is not None
            if is_up and not self.is_up:
                logger.info("the pool is back")
            elif self.is_up and not is_up:
                logger.warning("routing by load alone: %s", self._fault)
            self.is_up = is_up
            await asyncio.sleep(_CHECK_EVERY_S)

    def close(self) -> None:
        self._master.close()
        for threads in (self._scoring, self._waiting):
            threads.shutdown(cancel_futures=True)

    async def _call(
        self, threads: ThreadPoolExecutor, method: Any, request: Any, wait_s: float
    ) -> Any:
        call = functools.partial(method, request)
        try:
            reply = asyncio.get_running_loop().run_in_executor(threads, call)
            return await asyncio.wait_for(reply, wait_s + self._timeout_s)
        except (PoolUnavailable, ConfigError, KeyError, asyncio.TimeoutError) as error:
            self._fault = str(error) or "the master is slow"
            return None
