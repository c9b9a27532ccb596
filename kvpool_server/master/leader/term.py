"""One term as the leader: a core, its clock, and the tasks that keep the nodes informed."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from kvpool_client._common.protocol.constants import PURGE_S
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.cluster.nodes import TICK_S
from kvpool_server.master.cluster.sessions import SegmentSession
from kvpool_server.master.core import Core
from kvpool_server.master.observe.stats import Stats

# Logs go out at once after a lull, and otherwise this often. A crash forgets no more commits.
_BATCH_S = 0.02


class NotLeader(Exception):
    pass


class LeaderTerm:
    def __init__(self, core: Core, is_held: Callable[[], bool]) -> None:
        self.core, self.stats = core, Stats(core)
        self.is_held = is_held
        self._stirred = asyncio.Event()
        self._wakers = weakref.WeakKeyDictionary[SegmentSession, asyncio.Event]()

    def check(self) -> None:
        if not self.is_held():
            raise NotLeader

    def document(self) -> dict[str, Any]:
        return {"leader": self.is_held(), **self.stats.document()}

    async def run(self) -> None:
        """Until the office is lost."""
        serving = asyncio.create_task(self._serve_nodes())
        try:
            while self.is_held():
                await asyncio.sleep(TICK_S)
                self.core.tick()
                self.stir()
                if serving.done():
                    serving.result()
        finally:
            serving.cancel()
            for waker in self._wakers.values():
                waker.set()

    def stir(self) -> None:
        """Say that the nodes may have something new to hear."""
        self._stirred.set()

    def work(self) -> None:
        """Without waiting for the next batch."""
        lenders = self.core.lenders
        lenders.work()
        for lender, waker in self._wakers.items():
            if not waker.is_set() and lenders.has_orders(lender):
                waker.set()

    async def next_orders(self, lender: SegmentSession) -> pb.Orders | None:
        """None once the segment has left."""
        waker = self._wakers.setdefault(lender, asyncio.Event())
        if not self.core.lenders.has_orders(lender):
            waker.clear()
            await waker.wait()
        self.check()
        is_member = self.core.nodes.has(lender.member)
        return self.core.lenders.take_orders(lender) if is_member else None

    async def wait_for_nodes(self) -> None:
        while self.core.awaits_nodes:
            await asyncio.sleep(0.05)
            self.check()

    async def purge(self, number: int) -> pb.PurgeReply:
        """Wait for the live segments to record a purge."""

        async def recorded() -> None:
            while not self.core.is_recorded(number):
                self.stir()
                await asyncio.sleep(_BATCH_S)
                self.check()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(recorded(), PURGE_S)
        lenders = self.core.lenders
        unrecorded = lenders.unrecorded(number)
        return pb.PurgeReply(
            recorded_segments=len(lenders.all()) - len(unrecorded),
            unrecorded_nodes=sorted({x.member.node.name for x in unrecorded}),
        )

    async def _serve_nodes(self) -> None:
        while True:
            await self._stirred.wait()
            self._stirred.clear()
            self.work()
            while self.core.table.has_work:
                await asyncio.sleep(0.001)  # Calls come first.
                self.work()
            await asyncio.sleep(_BATCH_S)
