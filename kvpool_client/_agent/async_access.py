"""How a task waits for the master and for transfers, and what it undoes when it is cancelled."""

import asyncio
import contextlib
import functools
from concurrent.futures import Future
from typing import Any

from kvpool_client._agent.master_thread import MasterThread
from kvpool_client._agent.transfer_watcher import TransferWatcher
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import RENEW_S
from kvpool_client._common.protocol.messages import commit_request, marking, renewal_of
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._memory.batches import Batch
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.manager import TransferManager

_GRANTED = marking(pb.GRANTED)


class AsyncAccess:
    """The master and the data plane, for any number of tasks on any event loops."""

    def __init__(
        self, settings: Settings, master: MasterClient, transfers: TransferManager
    ) -> None:
        self._settings = settings
        self._transfers = transfers
        self._master = MasterThread(master)
        self._watcher = TransferWatcher()

    async def ask(self, request: pb.Request) -> pb.Reply:
        """Raises PoolUnavailable within `timeout_s`, which includes the time in the queue."""
        reply = self._master.submit(request)
        try:
            if not await _wait(reply, self._settings.timeout_s):
                raise PoolUnavailable(
                    f"no kvpool master answers at {self._settings.master} "
                    f"within {self._settings.timeout_s:g} s. Check it with 'kvpool doctor'."
                )
        except BaseException:
            # A commit is still sent. Its bytes are all in the pool, and its keys would stay busy.
            if request.HasField("reserve") and not reply.cancel():
                reply.add_done_callback(functools.partial(self._give_back, request))
            elif not request.HasField("commit"):
                reply.cancel()
            raise
        return reply.result()

    def tell(self, request: pb.Request) -> None:
        """Sends a request whose reply is not needed, ahead of every later one."""
        self._master.submit(request)

    async def transfer(self, request: pb.Request, reply: pb.Reply, batch: Batch) -> bytes:
        """Moves the blocks of a reserve or a locate, and returns a Result for each.

        However this ends, the transfer has stopped using the batch's memory by then.
        """
        handle = self._transfers.start(request, reply, batch.values)
        try:
            ended = self._watcher.watch(handle)
            while not await _wait(ended, RENEW_S):  # A transfer that stalls fails by itself.
                self._master.submit(renewal_of(request, reply))
        except asyncio.CancelledError:
            handle.cancel()
            while not handle.done:
                with contextlib.suppress(asyncio.CancelledError):  # The first is raised below.
                    await _wait(ended, RENEW_S)
            raise
        except BaseException:  # Such as GeneratorExit, after which a coroutine may not await.
            handle.cancel()
            raise
        finally:
            results = handle.results()  # This blocks if the transfer is still running.
        return results.tobytes()

    def close(self) -> None:
        """Call it once the data plane is closed."""
        self._master.close()
        self._watcher.close()

    def _give_back(self, reserve: pb.Request, answered: Future[pb.Reply]) -> None:
        """Returns the tickets of a reserve whose caller has stopped waiting for them."""
        if answered.exception() is None and pb.GRANTED in (reply := answered.result()).outcomes:
            rows = reply.outcomes.translate(_GRANTED)
            commit = commit_request(reserve, reply, rows, written=bytes(len(rows)))
            self._master.submit(commit, first=True)  # The caller may have queued the put again.


async def _wait(future: Future[Any], timeout_s: float) -> bool:
    """Returns whether another thread's future is done. A cancellation does not reach that future.

    asyncio.wait_for would not do: before Python 3.12 it can lose a cancellation.
    """
    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    def wake_from_thread(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(wake)

    future.add_done_callback(wake_from_thread)
    timer = loop.call_later(timeout_s, wake)
    try:
        await woken
    finally:
        timer.cancel()
    return future.done()
