"""KVPoolAdapter, the class that LMCache loads as an L2 adapter of type `native_plugin`."""

import asyncio
import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any

from kvpool_client.lmcache._settings import read_settings
from kvpool_client.lmcache._tier import PoolTier

# A task's id, whether it succeeded, an error message, and a result for each key.
_Completion = tuple[int, bool, str, list[bool]]


class KVPoolAdapter:
    """kvpool as the second tier of LMCache's multiprocess server.

    Its keyword arguments are LMCache's `adapter_params`, which must name a `weights_id`. A submit
    never waits: it starts a task on the adapter's own event loop, and returns the task's id. Every
    task completes, and its memory is LMCache's again from then on.
    """

    def __init__(self, **parameters: Any) -> None:
        self._tier = PoolTier(read_settings(parameters))
        self._task_ids = itertools.count()
        self._completions: deque[_Completion] = deque()
        self._event_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="kvpool-lmcache", daemon=True
        )
        self._thread.start()

    def event_fd(self) -> int:
        """A descriptor that is readable when a task has completed."""
        return self._event_fd

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        return self._submit(self._tier.look_up(keys))

    def submit_batch_get(self, keys: Sequence[str], chunks: Sequence[memoryview]) -> int:
        return self._submit(self._tier.load(keys, chunks))

    def submit_batch_set(self, keys: Sequence[str], chunks: Sequence[memoryview]) -> int:
        return self._submit(self._tier.store(keys, chunks), is_store=True)

    def drain_completions(self) -> list[_Completion]:
        """The tasks that have completed since the last call."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._event_fd)
        return [self._completions.popleft() for _ in range(len(self._completions))]

    def close(self) -> None:
        """Ends every task. Afterwards nothing uses LMCache's memory."""
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._end_tasks(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        os.close(self._event_fd)

    def _submit(self, call: Coroutine[Any, Any, list[bool]], is_store: bool = False) -> int:
        task_id = next(self._task_ids)

        async def run() -> None:
            results = await call
            # LMCache reads a store's result as a whole, and the others' key by key.
            succeeded = not is_store or all(results)
            error = "" if succeeded else "kvpool did not store every chunk"
            self._completions.append((task_id, succeeded, error, results))
            os.eventfd_write(self._event_fd, 1)

        asyncio.run_coroutine_threadsafe(run(), self._loop)
        return task_id

    async def _end_tasks(self) -> None:
        # It repeats, because asyncio.wait_for can lose a cancellation before Python 3.12.
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.1)
        await self._tier.close()
