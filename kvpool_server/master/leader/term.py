"""One term as the leader: the asyncio tasks that tick a core and release its orders."""

import asyncio
import weakref
from collections.abc import Callable
from typing import Any

from kvpool_client._common.protocol.constants import PURGE_S
from kvpool_client._common.system.malloc import return_freed_pages
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.cluster.segments import TICK_S
from kvpool_server.master.cluster.sessions import SegmentSession
from kvpool_server.master.core import Core
from kvpool_server.master.leader.shedding_queue import SheddingQueue
from kvpool_server.master.status import MasterStatus

# Orders go out at once after an idle time, and otherwise this often.
_BATCH_S = 0.02
_CALM_S = 8 * TICK_S


class NotLeader(Exception):
    """This master is a standby, or its term ended during the call."""


class LeaderTerm:
    """A core and its background tasks, for as long as `is_held` says that this master leads."""

    def __init__(self, core: Core, is_held: Callable[[], bool]) -> None:
        self.core = core
        self.status = MasterStatus(core)
        self.is_held = is_held
        self.calls = SheddingQueue()
        self.has_ended = False
        self._may_have_work = asyncio.Event()
        self._orders_ready = weakref.WeakKeyDictionary[SegmentSession, asyncio.Event]()

    def check_held(self) -> None:
        if not self.is_held():
            raise NotLeader

    def document(self) -> dict[str, Any]:
        """The status document, with whether this master leads."""
        return {"leader": self.is_held(), **self.status.document()}

    async def run(self) -> None:
        """Tick the core and dispatch its orders, until the term ends."""
        dispatcher = asyncio.create_task(self._dispatch_in_batches())
        calm_s = 0.0  # Since the term began, or since its last overload.
        try:
            while self.is_held():
                await asyncio.sleep(TICK_S)
                self.core.tick()
                self.notify()
                calm_s = 0.0 if self.calls.is_overloaded else calm_s + TICK_S
                if calm_s == _CALM_S:
                    return_freed_pages()  # The calls that piled up may have taken gigabytes.
                if dispatcher.done():
                    dispatcher.result()  # Raises what ended it.
        finally:
            self.has_ended = True
            dispatcher.cancel()
            for ready in self._orders_ready.values():
                ready.set()

    def notify(self) -> None:
        """Note that the core may have new orders. They go out with the next batch."""
        self._may_have_work.set()

    def dispatch_now(self) -> None:
        """Do a slice of background work, and wake the sessions that have orders to send."""
        sessions = self.core.sessions
        sessions.do_background_work()
        changed = sessions.take_changed()
        for session in self._orders_ready if changed is None else changed:
            self.wake(session)

    def wake(self, session: SegmentSession) -> None:
        """Have a session's orders sent, if it has any."""
        ready = self._orders_ready.get(session)
        if ready and not ready.is_set() and self.core.sessions.has_orders(session):
            ready.set()

    async def next_orders(self, session: SegmentSession) -> pb.Orders | None:
        """Wait for a session's next orders. Returns None once its segment has left."""
        ready = self._orders_ready.setdefault(session, asyncio.Event())
        if not self.core.sessions.has_orders(session):
            ready.clear()
            await ready.wait()
        self.check_held()
        if not self.core.segments.has(session.segment):
            return None
        return self.core.sessions.take_orders(session)

    async def wait_for_segments(self) -> None:
        """Early in a term, wait until the segments have had time to reconnect."""
        while self.core.delays_admin_commands:
            await asyncio.sleep(0.05)
            self.check_held()

    async def wait_for_purge(self, number: int) -> pb.PurgeReply:
        """Wait up to PURGE_S for the live segments to record a purge, and say which have not."""
        await self.wait_until(lambda: self.core.is_purge_recorded(number))
        return self.core.deletions.reply(number)

    async def wait_for_inventories(self) -> None:
        """Early in a term, wait until the segments that are up have listed their blocks."""
        await self.wait_for_segments()
        await self.wait_until(
            lambda: not any(s.is_up and s.is_sending_inventory for s in self.core.segments)
        )

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Keep the background work going until the condition holds, or for PURGE_S."""
        deadline_s = asyncio.get_running_loop().time() + PURGE_S
        while not condition() and asyncio.get_running_loop().time() < deadline_s:
            self.notify()
            await asyncio.sleep(_BATCH_S)
            self.check_held()

    async def _dispatch_in_batches(self) -> None:
        while True:
            await self._may_have_work.wait()
            self._may_have_work.clear()
            self.dispatch_now()
            while self.core.table.has_work:
                await asyncio.sleep(0.001)  # Lets clients' calls run between the slices.
                self.dispatch_now()
            await asyncio.sleep(_BATCH_S)
